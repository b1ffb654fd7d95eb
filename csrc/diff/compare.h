#pragma once

#include <functional>

#include "diff/comparison.h"
#include "recording/read/reader.h"

// Finds where two runs first differ. docs/diff.md gives the rules.
namespace simple_trace::diff {

struct CompareOptions {
  double rtol = 0;         // with 0, the comparison is exact
  bool by_module = false;  // whether to fill Comparison::modules
  std::function<void()> tick = [] {};
};

// Reads both to their ends, in bounded memory, calling `tick` as it goes. They must have been
// opened with reading_options().
Comparison compare(recording::Reader& a, recording::Reader& b, CompareOptions options);

}  // namespace simple_trace::diff
