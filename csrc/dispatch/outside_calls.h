#pragma once

#include <span>
#include <string_view>

#include "trace/outside_op.h"

// Calls that bypass the dispatcher, reported by whoever makes them. See Capture.
namespace simple_trace::dispatch {

void* enter_outside(const OutsideOp& op, std::span<const OutsideValue> arguments);
void leave_outside(void* frame, std::span<const OutsideValue> results);
void leave_outside_raising(void* frame, std::string_view message);

}  // namespace simple_trace::dispatch
