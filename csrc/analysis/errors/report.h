#pragma once

#include "analysis/errors/failures.h"
#include "analysis/flow/last_call.h"
#include "event/ending.h"
#include "recording/read/fate.h"

// Puts the end of a process into words.
namespace simple_trace::analysis {

struct Circumstances {
  bool synced;  // the option `sync` was on
  bool is_child;
};

// `failure` is the op that raised the exception, or null if none did. `raised` are all that raised.
Finding exception_finding(const Ending& ending, const Failure* failure,
                          const std::deque<Failure>& raised, Circumstances circumstances);
// A hint about an op that raised shortly before a process died or stopped making progress.
Finding earlier_error_finding(const Failure& failure, bool synced);
// For a process that crashed, was killed or exited with an error, and recorded no exception.
// `failure` is the op that it was running, or that raised last of all.
Finding death_finding(const recording::Fate& fate, const Failure* failure,
                      const flow::LastCall& last, bool synced);

}  // namespace simple_trace::analysis
