#pragma once

#include "analysis/analysis.h"
#include "rules/error/failures.h"

namespace simple_trace::analysis {

// For the summary and the page: the last few ops of each recording that raised (the rule "raised"),
// whether or not that ended the program, and those that never returned (the rule "unfinished").
class FailedOps final : public Analysis {
 public:
  void call_into(const Call& call) override { log_.begin(call); }
  void step_out(const Call& call) override { log_.end(call, call.failed()); }

  [[nodiscard]] uint64_t times_raised() const { return log_.times_raised; }

 private:
  void cut_off(const Call& call, bool never_returned) override { log_.end(call, never_returned); }
  void recording_ended(const recording::Reader& reader) override;
  void add_finding(const Failure& failure, std::string_view heading, bool synced);

  FailureLog log_;
};

}  // namespace simple_trace::analysis
