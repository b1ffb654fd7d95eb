#pragma once

#include <string>
#include <vector>

// Compiles the kernel with torch's NVRTC. An architecture is a number such as 90 for sm_90. All of
// this throws std::runtime_error if NVRTC is missing or fails.
namespace simple_trace::stats::cuda {

// The architectures that NVRTC can compile for, in ascending order.
std::vector<int> supported_architectures();

struct Compiled {
  std::string image;  // machine code or, for a GPU that NVRTC does not know, PTX
  std::string log;
};
Compiled compile_kernel(int architecture, const std::vector<std::string>& more_options = {});

// Returns the compiled kernel, from the user's cache folder if an earlier process has stored it.
std::string cached_kernel(int architecture);

}  // namespace simple_trace::stats::cuda
