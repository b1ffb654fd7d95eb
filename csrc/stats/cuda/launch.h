#pragma once

#include <cstdint>

#include "stats/row_sums.h"
#include "stats/scalar.h"
#include "stats/sketch.h"

// What the host and the CUDA kernel exchange. NVRTC compiles this too.
namespace simple_trace::stats::cuda {

inline constexpr const char* kKernelName = "simple_trace_measure";
inline constexpr uint32_t kThreads = 256;

// Squares of doubles are summed in three ranges, so that none overflows or underflows.
inline constexpr double kRangeLimit = 0x1p480;
inline constexpr double kRangeScale = 0x1p600;

enum Real : uint8_t { kSum, kLargeSum, kSquares, kSmallSquares, kLargeSquares, kMin, kMax, kReals };
enum Word : uint8_t { kNans, kPosInfs, kNegInfs, kHash, kWords };

// The totals of one task, or of a whole item.
struct Sums {
  double reals[kReals];
  uint64_t words[kWords];
  float sketch[kSketchSize];
};

// A tensor with more dimensions than this gets no box. Complex parts count as one more.
inline constexpr uint32_t kBoxAxes = 8;

// Where an item's NaN and Inf lie. Each number is the largest that any of them gives, so zeros mean
// that there are none.
struct BoxBounds {
  unsigned long long from_start[kBoxAxes];  // the last index plus one
  unsigned long long from_end[kBoxAxes];    // the size minus the first index
};

// An item's part of the pending read on the host.
struct ItemResult {
  Sums sums;
  // The kernel touches these only if the item is not finite. The host sets the sizes of its axes
  // here, innermost first and then zeros, so that they take no room among the parameters.
  uint64_t sizes[kBoxAxes];
  BoxBounds bounds;
};

// The most numbers that a thread loads at once.
constexpr uint32_t vector_size(size_t width) {
  return width == 1 ? 8 : 16 / width;
}

// One pass over one tensor. It is cut into tasks, each of which is run by one block.
struct WorkItem {
  enum Flag : uint8_t {
    kSummarised = 1,
    kHashed = 2,
    kSketched = 4,
    kNegated = 8,
    kImaginary = 16,  // it covers imaginary parts, so its first logical index is 1
    kVectors = 32,    // its numbers lie in aligned runs of vector_size()
    kResult = 64,     // if it is not finite, the suspects are read
    kRows = 128,      // it gives fingerprints and no totals; a RowOutput follows its axes
  };

  const char* data;
  uint64_t count;
  uint16_t first_task;
  uint16_t tasks;
  Scalar scalar;
  uint8_t flags;
  uint8_t first_axis;  // an index into Launch::entries
  uint8_t rank;        // 0 if the numbers are adjacent and in logical order
};

struct Axis {
  uint64_t size;
  uint64_t stride;
  uint64_t index_step;
};

struct RowOutput {
  uint64_t length;          // of a row
  uint64_t segment_length;  // a multiple of kRowSums, unless it is that of a row
  float* sums;              // on the host, for each segment of each row
};

// This many entries fit in the 4 KB of kernel parameters that every GPU accepts.
inline constexpr uint32_t kMaxEntries = 168;
// The suspects are split into about this many tasks at most, and so are the other items.
inline constexpr uint32_t kSharedTasks = 1024;
inline constexpr uint32_t kMaxTasks = 2 * kSharedTasks + kMaxEntries;

// Every launch leaves the counts at zero.
struct Counters {
  uint32_t finished_tasks[kMaxEntries];  // by item
  uint32_t suspect_tasks_taken;
  uint32_t finished_blocks;
  uint64_t non_finite_op;  // the latest call that had a non-finite result
  BoxBounds bounds[kMaxEntries];
};

// Device memory, which one stream uses at a time.
struct Scratch {
  Counters counters;
  Sums tasks[kMaxTasks];
};

// The kernel's parameter. Items fill the entries from the front, suspects last, and axes fill them
// from the back.
struct Launch {
  Scratch* scratch;
  ItemResult* results;  // on the host, one for each item
  uint64_t* stamp;      // on the host; null unless this is the op's last launch
  uint64_t stamp_value;
  uint64_t op;
  uint32_t items;
  uint32_t first_suspect_task;
  uint32_t tasks;
  union Entry {
    WorkItem item;
    Axis axis;
    RowOutput rows;
  } entries[kMaxEntries];
};
static_assert(sizeof(Launch) <= 4096);

}  // namespace simple_trace::stats::cuda
