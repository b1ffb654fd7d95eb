#pragma once

#include <span>
#include <string>
#include <string_view>

#include "event/consumer.h"
#include "session/hooks.h"

// This layer is built without Python. The package reaches it through DispatchHooks, and it reaches
// the package by calling ops that the package defines.
namespace simple_trace::capture {

// See the members of DispatchHooks with these names.
void* enter_outside(const OutsideOp& op, std::span<const OutsideValue> arguments);
void leave_outside(void* running, std::span<const OutsideValue> results);
void leave_outside_raising(void* running, std::string_view message);
void observe(const std::string& call, std::span<void* const> results);

// Raises the package's NonFiniteError if the package is loaded, and otherwise throws the C++ one.
[[noreturn]] void raise_in_program(const FindingError& error);

// Calls breakpoint() if the package is loaded, and otherwise raises SIGTRAP. Returns whether an
// exception is waiting for the function that follows.
bool open_debugger();
void raise_exception_of_debugger();

}  // namespace simple_trace::capture
