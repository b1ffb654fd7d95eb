#pragma once

#include <simple_trace/simple_trace.h>

#include <functional>
#include <memory>

#include "event/call.h"
#include "event/consumer.h"
#include "session/destination.h"

namespace simple_trace {

struct Output {
  // Makes each thread's sink, and is empty if the options ask for no trace.
  std::function<std::shared_ptr<Consumer>(const ThreadId&)> make_sink;
  std::shared_ptr<files::Claim> recording{};
};

// Opens the output that the options ask for. A new kind of sink is chosen here.
Output open_sinks(const Options& options, const Details& details, Destination& destination,
                  bool prints_to_descriptor);

}  // namespace simple_trace
