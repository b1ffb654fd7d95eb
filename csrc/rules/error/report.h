#pragma once

#include "event/exception_event.h"
#include "model/last_call.h"
#include "recording/read/process_exit.h"
#include "rules/error/failures.h"

// Puts the end of a process into words.
namespace simple_trace::analysis {

struct Circumstances {
  bool synced;  // the option `sync` was on
  bool is_child;
};

// `failure` is the op that raised the exception, or null if none did. `raised` are all that raised.
Finding exception_finding(const ExceptionEvent& exception, const Failure* failure,
                          const std::deque<Failure>& raised, Circumstances circumstances);
// A hint about an op that raised shortly before a process died or stopped making progress.
Finding earlier_error_finding(const Failure& failure, bool synced);
// For a process that crashed, was killed or exited with an error, and recorded no exception.
// `failure` is the op that it was running, or that raised last of all.
Finding death_finding(const recording::ProcessExit& exit, const Failure* failure,
                      const model::LastCall& last, bool synced);

}  // namespace simple_trace::analysis
