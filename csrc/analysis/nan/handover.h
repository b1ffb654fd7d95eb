#pragma once

#include <span>
#include <vector>

#include "analysis/nan/origin.h"

// A worker, such as a DataLoader's, hands tensors to its parent in shared memory, which the parent
// gets without running an op. The two sides are matched by the tensors' figures.
namespace simple_trace::analysis {

struct Handover {
  values::Summary summary;  // of the whole storage
  int64_t time_ns;
  Taint taint;
};

// If the values came into this process from one of these, returns their trail from the worker on.
// Otherwise it returns `taint`.
Taint traced_to_worker(const Taint& taint, std::span<const Handover> handovers);

// In live tracing, handovers go from the workers to their parent through the mailbox.
void post_handover(const Handover& handover);
std::vector<Handover> posted_handovers();

}  // namespace simple_trace::analysis
