#pragma once

#include "event/finding.h"
#include "model/process.h"

// Matches the end of a process with the op that caused it, and puts that into words.
namespace simple_trace::rules::error {

using model::Failure;

// These two take the failures of one process, newest first.
// The ops that may have raised this exception, or one from which it was made, newest first.
std::vector<const Failure*> sources_of(const ExceptionEvent& exception,
                                       const std::deque<Failure>& raised);
// The last op that raised in this step, which may have set off whatever followed, or else null.
const Failure* raised_in_step(const Where& where, const std::deque<Failure>& raised);

struct ErrorContext {
  bool synced;  // the option `sync` was on
  bool is_child;
};

// `failure` is the op that raised the exception, or null if none did. `raised` are all that raised.
Finding exception_finding(const ExceptionEvent& exception, const Failure* failure,
                          const std::deque<Failure>& raised, ErrorContext context);
// A hint about an op that raised shortly before a process died or stopped making progress.
Finding earlier_error_finding(const Failure& failure, bool synced);
// For a process that crashed, was killed or exited with an error, and recorded no exception.
// `failure` is the op that it was running, or that raised last of all.
Finding death_finding(const recording::ProcessExit& exit, const Failure* failure,
                      const model::LastCall& last, bool synced);

// What ended each process of a job, and which of them brought the others down. Causes come first.
std::vector<Finding> explain_deaths(const std::vector<model::Process>& processes, size_t most);

}  // namespace simple_trace::rules::error
