#pragma once

#include <simple_trace/simple_trace.h>

#include <functional>
#include <memory>

#include "trace/destination.h"
#include "trace/event.h"

namespace simple_trace {

// Makes each thread's sink. They all feed one open output.
using SinkFactory = std::function<std::shared_ptr<Sink>(const ThreadId&)>;

// Opens the output that the options ask for. A new kind of sink is chosen here.
SinkFactory open_sinks(const Options& options, Destination& destination, int console_descriptor,
                       int rank);

}  // namespace simple_trace
