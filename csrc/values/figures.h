#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "values/sketch.h"

namespace simple_trace::values {

// Norm, min, max and mean cover the finite values. With none, the last three are NaN.
struct Summary {
  double norm = 0;
  double min = 0;
  double max = 0;
  double mean = 0;
  int64_t nan = 0;
  int64_t posinf = 0;
  int64_t neginf = 0;

  [[nodiscard]] bool all_finite() const { return nan == 0 && posinf == 0 && neginf == 0; }
};

// What is known of a tensor's values.
struct Figures {
  std::optional<Summary> summary;
  std::optional<uint64_t> hash;
  std::optional<Sketch> sketch;

  void clear() {
    summary.reset();
    hash.reset();
    sketch.reset();
  }
};

// Which figures to compute.
struct Wanted {
  bool summary = false;
  bool hash = false;
  bool sketch = false;  // only together with the hash

  [[nodiscard]] bool any() const { return summary || hash; }
  [[nodiscard]] bool covers(Wanted other) const {
    return summary == other.summary && hash == other.hash && (sketch || !other.sketch);
  }
  bool operator==(const Wanted&) const = default;
};

// Running totals over part of a tensor. The sums are long double for its range: the square of any
// double fits.
struct Totals {
  long double sum = 0;
  long double squares = 0;
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  int64_t finite = 0;
  int64_t nan = 0;
  int64_t posinf = 0;
  int64_t neginf = 0;
  uint64_t hash = 0;
  Sketch sketch{};

  void add(const Totals& other);
  void add_zeros(int64_t count);
  // Makes the sums and counts those of `times` copies of the values. The hash is left alone.
  void repeat(int64_t times);
  [[nodiscard]] Figures figures(Wanted wanted) const;
};

}  // namespace simple_trace::values
