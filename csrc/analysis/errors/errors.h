#pragma once

#include <deque>

#include "analysis/analysis.h"
#include "analysis/flow/nesting.h"

namespace simple_trace::analysis {

// Finds the last few ops of each recording that raised (the rule "error"), and those that never
// returned (the rule "unfinished").
class Errors final : public Analysis {
 public:
  void call_into(const Call& call) override { ++threads_[call.thread].open_calls; }
  void step_out(const Call& call) override { end_call(call, call.raised); }

  [[nodiscard]] uint64_t times_raised() const { return times_raised_; }

 private:
  struct Failure {
    Call innermost;
    std::optional<Call> outermost;  // what the program called, if that is another op
  };
  struct Thread {
    size_t open_calls = 0;
    std::optional<Call> innermost;  // of the failure that is unwinding

    [[nodiscard]] bool is_idle() const { return open_calls == 0; }
  };

  void cut_off(const Call& call, bool never_returned) override { end_call(call, never_returned); }
  void recording_ended(const recording::Reader& reader) override;
  void end_call(const Call& call, bool failed);
  void add_finding(const Failure& failure, std::string_view heading, bool synced);

  flow::ByThread<Thread> threads_;
  std::deque<Failure> raised_;  // newest first
  std::vector<Failure> unfinished_;
  uint64_t times_raised_ = 0;
};

inline constexpr Kind kErrors{.name = "errors", .title = "search for errors", .make = make<Errors>};

}  // namespace simple_trace::analysis
