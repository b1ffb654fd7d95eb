#pragma once

#include <vector>

#include "dispatch/describe.h"
#include "dispatch/frame.h"

// What the analyses need to tell a value that arrived from one that was computed.
namespace simple_trace::dispatch {

// Marks the storages that are new, and reads the inputs whose values no op has shown: weights, data
// from numpy, what a collective wrote.
void read_new_inputs(Frame& frame, const std::vector<DescribedTensor>& arguments);
// Call it once the results have their figures.
void note_results(Frame& frame, const std::vector<DescribedTensor>& results);
// For a call that raised or made NaN or Inf: reads the rest of its inputs, which settles whether
// they were to blame. Only on the CPU is that known in time.
void read_other_inputs(Frame& frame);

}  // namespace simple_trace::dispatch
