#pragma once

#include <string>

namespace simple_trace::dispatch {

// Throws NonFiniteError: Python's in a Python program, and otherwise C++'s.
[[noreturn]] void raise_non_finite(const std::string& report);

}  // namespace simple_trace::dispatch
