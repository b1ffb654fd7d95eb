#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <optional>

#include "diff/graph.h"

namespace simple_trace::diff {

// One run begins with the weights that the other reached after some steps, as from a checkpoint.
struct Resumption {
  size_t resumed;                // which of the two runs
  std::array<int64_t, 2> steps;  // that begin with those weights
};

// Both recordings must have hashes.
std::optional<Resumption> find_resumption(const std::array<std::filesystem::path, 2>& paths,
                                          Evidence evidence, const std::function<void()>& tick);

}  // namespace simple_trace::diff
