#pragma once

#include <vector>

#include "capture/describe/describer.h"
#include "capture/locate/locator.h"

// A collector adds something optional to calls that have been described, such as statistics.
namespace simple_trace::capture {

// A call that is beginning with these arguments, or ending with these results.
struct DescribedCall {
  RunningCall& running;
  c10::ArrayRef<c10::IValue> values;
  const std::vector<DescribedTensor>& tensors;
  const Locator& locator;
};

// Those that one session needs, in the order in which they run.
struct Collectors {
  using Collect = void (*)(const DescribedCall&);

  static const Collectors& of(ThreadSink& sink) {
    if (!sink.collectors) [[unlikely]]
      sink.collectors = std::make_shared<Collectors>(sink);
    return *sink.collectors;
  }
  explicit Collectors(const ThreadSink& sink);

  std::vector<Collect> before_op;
  std::vector<Collect> after_op;
  std::vector<Collect> after_error;  // which have no values
};

}  // namespace simple_trace::capture
