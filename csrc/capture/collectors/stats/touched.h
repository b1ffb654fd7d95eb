#pragma once

#include "capture/describe/running_call.h"

// Replay buffers, caches of keys and values, and mapped data sets are large, and an op touches
// little of them. Unless a consumer needs whole statistics, only that little is read.
namespace simple_trace::capture {

// Sets `running.touch`, for a call that is beginning.
void plan_touch(RunningCall& running, c10::ArrayRef<c10::IValue> arguments);
// The values that are in the touched elements now. It is undefined if torch cannot pick them.
at::Tensor touched_values(const Touch& touch);
// Whether a result is large memory that was there before, which the op only shows, or writes to on
// behalf of a small write. An op that computes with a part of it reads that part.
bool stays_unread(const RunningCall& running, const at::Tensor& result, const TensorInfo& info);

}  // namespace simple_trace::capture
