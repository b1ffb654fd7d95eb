#pragma once

#include <span>
#include <vector>

#include "rules/nan/origin.h"

// A worker, such as a DataLoader's, hands tensors to its parent in shared memory, which the parent
// gets without running an op. The two sides are matched by the tensors' statistics.
namespace simple_trace::rules::nan {

struct WorkerOutput {
  stats::Summary summary;  // of the whole storage
  int64_t time_ns;
  Taint taint;
};

// If the values came into this process from one of these, returns their path from the worker on.
// Otherwise it returns `taint`.
Taint traced_to_worker(const Taint& taint, std::span<const WorkerOutput> worker_outputs);

// In live tracing, worker outputs go from the workers to their parent through the mailbox.
void post_worker_output(const WorkerOutput& worker_output);
std::vector<WorkerOutput> posted_worker_outputs();

}  // namespace simple_trace::rules::nan
