#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "stats/row_sums.h"
#include "stats/sketch.h"

namespace simple_trace::stats {

// The norm, min, max and mean cover only the finite values. If there are none, the min, max and
// mean are NaN. On a device without the CUDA kernel, any of the four is NaN if it could not be
// computed.
struct Summary {
  double norm = 0;
  double min = 0;
  double max = 0;
  double mean = 0;
  int64_t nan = 0;
  int64_t posinf = 0;
  int64_t neginf = 0;
  // True if the non-finite values were detected but not counted. A count of 1 then means "at least
  // one", and if there is a NaN, any Inf may have gone unnoticed.
  bool uncounted = false;
  bool is_partial = false;  // see TensorStats::touched
  // The tensor is a cast that was not read, and these numbers follow from its source's. No
  // recording holds such a summary.
  bool is_inferred = false;

  [[nodiscard]] bool all_finite() const { return nan == 0 && posinf == 0 && neginf == 0; }
};

// Why a tensor that should have statistics has none. Recordings hold these numbers.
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

// The fingerprints of a tensor's rows, in logical order.
using Rows = std::vector<RowSums>;

// The first and the last index, along one dimension, at which there is a NaN or Inf.
struct Extent {
  int64_t first = std::numeric_limits<int64_t>::max();
  int64_t last = -1;

  void add(const Extent& other) {
    first = std::min(first, other.first);
    last = std::max(last, other.last);
  }
  bool operator==(const Extent&) const = default;
};
using Box = std::vector<Extent>;  // one for each dimension

// What is known of a tensor's values.
struct TensorStats {
  std::optional<Summary> summary;
  std::optional<uint64_t> hash;
  std::optional<Sketch> sketch;
  // The contents of newly allocated, uninitialised memory. If they change although no op wrote to
  // the memory, then code outside the dispatcher did.
  std::optional<Summary> unwritten;
  Gap gap = Gap::None;
  std::shared_ptr<const Rows> rows{};
  std::shared_ptr<const Box> box{};  // only if the summary is not all finite
  // In place of `summary`, that of the few elements which the op wrote or picked. It is kept apart,
  // so that nothing can compare it with a whole tensor's.
  std::optional<Summary> touched{};

  // Of all the elements, or else of those that were touched.
  [[nodiscard]] const std::optional<Summary>& any_summary() const {
    return summary ? summary : touched;
  }
  void clear() {
    touched.reset();
    unwritten.reset();
    gap = Gap::None;
    summary.reset();
    hash.reset();
    sketch.reset();
    rows.reset();
    box.reset();
  }
};

// Which statistics to compute.
struct Wanted {
  bool summary = false;
  bool hash = false;
  bool sketch = false;   // only together with the hash
  bool rows = false;     // likewise, and only for a tensor of which count_rows() finds some
  bool box = false;      // only together with the summary
  bool partial = false;  // the summary is for TensorStats::touched

  [[nodiscard]] bool any() const { return summary || hash; }
  [[nodiscard]] bool covers(Wanted other) const {
    return summary == other.summary && hash == other.hash && (sketch || !other.sketch) &&
           (rows || !other.rows);
  }
  bool operator==(const Wanted&) const = default;
};

// Why a tensor is read.
enum class Role : uint8_t {
  Result,
  View,  // the result of an op that computed nothing
  Input,
  Suspect,    // an input that matters only if one of the same op's results is not finite
  Unwritten,  // see TensorStats::unwritten
};

// The situation in which we wait for statistics that a device has not delivered yet.
enum class Wait : uint8_t {
  InOp,   // the program is running an op, so it is safe to synchronise with the device
  AtEnd,  // tracing or a thread is ending, so the wait makes no call to CUDA
};

// Running totals over part of a tensor. The sums are long double because its range can hold the
// square of any double.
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
  std::shared_ptr<Rows> rows{};  // add() appends them
  std::shared_ptr<Box> box{};

  [[nodiscard]] bool all_finite() const { return nan == 0 && posinf == 0 && neginf == 0; }
  void add(const Totals& other);
  void add_zeros(int64_t count);
  // Makes the sums and counts those of `times` copies of the values. The hash is left alone.
  void repeat(int64_t times);
  [[nodiscard]] TensorStats stats(Wanted wanted) const;
};

}  // namespace simple_trace::stats
