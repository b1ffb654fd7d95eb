#pragma once

#include <simple_trace/simple_trace.h>

#include <functional>
#include <memory>

#include "trace/destination.h"
#include "trace/details.h"
#include "trace/event.h"

namespace simple_trace {

struct Output {
  // Makes each thread's sink, and is empty if the options ask for no trace.
  std::function<std::shared_ptr<Sink>(const ThreadId&)> make_sink;
  std::shared_ptr<files::Claim> recording{};
};

// Opens the output that the options ask for. A new kind of sink is chosen here.
Output open_sinks(const Options& options, const Details& details, Destination& destination,
                  bool prints_to_descriptor);

}  // namespace simple_trace
