#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "values/sketch.h"

namespace simple_trace::values {

// Norm, min, max and mean cover the finite values. With none, the last three are NaN, and so is any
// of the four that a device without the CUDA kernel could not work out.
struct Summary {
  double norm = 0;
  double min = 0;
  double max = 0;
  double mean = 0;
  int64_t nan = 0;
  int64_t posinf = 0;
  int64_t neginf = 0;
  // The tensor is not finite and was not counted: 1 means some, and a NaN hides any Inf.
  bool uncounted = false;

  [[nodiscard]] bool all_finite() const { return nan == 0 && posinf == 0 && neginf == 0; }
};

// Why a device gave no figures for a tensor that should have had some. Recordings hold the numbers.
enum class Gap : uint8_t {
  None,
  Captured,
  NeverArrived,
  DeviceError,
  NoMemory,
  Forked,
  Unreadable,
  MemoryGone
};

// What is known of a tensor's values.
struct Figures {
  std::optional<Summary> summary;
  std::optional<uint64_t> hash;
  std::optional<Sketch> sketch;
  // What newly allocated memory happened to hold. If that changes with no op, other code wrote it.
  std::optional<Summary> unwritten;
  Gap gap = Gap::None;

  void clear() {
    unwritten.reset();
    gap = Gap::None;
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

// Why a tensor is read.
enum class Role : uint8_t {
  Result,
  View,  // as a result, but the op computed nothing
  Input,
  Suspect,    // an input that matters only if one of the same op's results is not finite
  Unwritten,  // see Figures::unwritten
};

// When figures that a device still owes are waited for.
enum class Wait : uint8_t {
  InOp,   // the program is running an op, so the device may be asked
  AtEnd,  // tracing or a thread is ending, so the wait is bounded and makes no call to CUDA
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
  bool uncounted = false;

  [[nodiscard]] bool all_finite() const { return nan == 0 && posinf == 0 && neginf == 0; }
  void add(const Totals& other);
  void add_zeros(int64_t count);
  // Makes the sums and counts those of `times` copies of the values. The hash is left alone.
  void repeat(int64_t times);
  [[nodiscard]] Figures figures(Wanted wanted) const;
};

}  // namespace simple_trace::values
