#pragma once

#include "recording/read/job.h"
#include "rules/registry.h"

namespace simple_trace {

struct CheckRequest {
  std::vector<std::string> ignore{};
  bool lists_all = false;
  bool wants_ids = false;  // of the tensors in the findings' calls
  bool is_quiet = false;   // it prints no progress and no warnings
  // Gets the model of each recording before it is read, on the thread that will read it. What it
  // returns is kept until then.
  std::function<std::shared_ptr<void>(model::Run&)> watch{};
};

// Runs the analysis over a job's recordings, on all cores. Throws if it has a single rule, and a
// recording lacks what that needs.
Report check_job(const recording::Job& job, const rules::Analysis& analysis,
                 const CheckRequest& request);

}  // namespace simple_trace
