#pragma once

#include <vector>

#include "dispatch/describe.h"
#include "dispatch/frame.h"
#include "dispatch/readings.h"

// What the analyses need to tell a value that arrived from one that was computed.
namespace simple_trace::dispatch {

// Marks the storages that are new, and reads the inputs whose values no op has shown: weights, data
// from numpy, what a collective wrote. Those that can wait for the op's end go to `frame.unread`.
void meet_inputs(Frame& frame, const std::vector<DescribedTensor>& arguments);
// Call it after adding the results. Inputs that were shown before are read again only if a result
// is not finite, which settles whether they were to blame, or if the call is `in_doubt` already.
void add_unread_inputs(Frame& frame, bool in_doubt, Readings& readings);
void read_inputs_after_error(Frame& frame);

}  // namespace simple_trace::dispatch
