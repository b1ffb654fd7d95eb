#pragma once

#include <functional>

#include "diff/comparison.h"
#include "diff/rows/shape_counts.h"
#include "recording/read/reader.h"

// Finds where two runs first differ. docs/diff.md gives the rules.
namespace simple_trace::diff {

struct CompareOptions {
  std::optional<double> rtol{};  // as the user gave it; with 0, the comparison is exact
  Rounding chosen{};             // in its place
  bool by_module = false;        // whether to fill Comparison::modules
  bool may_be_resumed = true;    // the search for that may read both recordings to their ends
  std::function<void()> tick = [] {};
};

// Reads both to their ends, in bounded memory, calling `tick` as it goes. They must have been
// opened with reading_options().
Comparison compare(recording::Reader& a, recording::Reader& b, const CompareOptions& options);

// If so, compare() has stopped early. Call it again, with Comparison::rounding_of_types as chosen.
bool needs_larger_tolerance(const CompareOptions& options, const Comparison& comparison);

// Pairs the calls of two runs in order, and compares each pair. `comparison` must have its
// evidence and tolerance. Every call is counted in `shape_counts`.
void compare_in_order(recording::Reader& a, recording::Reader& b, const CompareOptions& options,
                      ShapeCounts& shape_counts, Comparison& comparison);

// For two ranks of one job: sets `first` to the first collective on which they disagree, and adds a
// note. For other recordings it does nothing.
void compare_collectives(const std::filesystem::path& a, const std::filesystem::path& b,
                         Comparison& comparison);

}  // namespace simple_trace::diff
