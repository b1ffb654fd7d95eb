#pragma once

#include <span>
#include <string>
#include <string_view>

#include "session/hooks.h"

// This layer is built without Python. The package reaches it through Capture, and it reaches the
// package by calling ops that the package defines.
namespace simple_trace::dispatch {

// See the members of Capture with these names.
void* enter_outside(const OutsideOp& op, std::span<const OutsideValue> arguments);
void leave_outside(void* running, std::span<const OutsideValue> results);
void leave_outside_raising(void* running, std::string_view message);
void observe(const std::string& call, std::span<void* const> results);

// Raises the package's NonFiniteError if the package is loaded, and otherwise throws the C++ one.
[[noreturn]] void raise_in_program(const std::string& message);

}  // namespace simple_trace::dispatch
