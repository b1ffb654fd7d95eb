#pragma once

#include <string>
#include <vector>

#include "dispatch/describe.h"

// This layer is built without Python, so it reaches the Python package through ops that the package
// defines.
namespace simple_trace::dispatch {

// Raises the package's NonFiniteError if it is loaded, and else throws the C++ one.
[[noreturn]] void raise_non_finite(const std::string& report);

// Hands a finished call and its results to the one-call check that is running.
void show_to_check(const Call& call, const std::vector<DescribedTensor>& results);

}  // namespace simple_trace::dispatch
