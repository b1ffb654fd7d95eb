#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "dispatch/describe/describer.h"
#include "session/hooks.h"

// Calls that bypass the dispatcher, reported by whoever makes them. See Capture.
namespace simple_trace::dispatch {

void* enter_outside(const OutsideOp& op, std::span<const OutsideValue> arguments);
void leave_outside(void* running, std::span<const OutsideValue> results);
void leave_outside_raising(void* running, std::string_view message);

// This layer is built without Python, so it reaches the Python package through ops that the package
// defines.

// Raises the package's NonFiniteError if it is loaded, and else throws the C++ one.
[[noreturn]] void raise_non_finite(const std::string& report);

// Hands a finished call and its results to the one-call check that is running.
void show_to_check(const Call& call, const std::vector<DescribedTensor>& results);

}  // namespace simple_trace::dispatch
