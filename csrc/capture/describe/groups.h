#pragma once

#include <ATen/core/ivalue.h>

#include "capture/describe/running_call.h"

namespace simple_trace::capture {

// Fills in `running.call.group` if the call hands work to a process group's backend, or does that
// work in its own kernel.
void describe_group(RunningCall& running, c10::ArrayRef<c10::IValue> arguments);

}  // namespace simple_trace::capture
