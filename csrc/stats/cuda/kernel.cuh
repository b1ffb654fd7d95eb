#pragma once

#include "stats/cuda/launch.h"
#include "stats/float8.h"
#include "stats/hash.h"

// The kernel that computes all the statistics of one call's tensors. NVRTC compiles it for the GPU,
// and the tests' simulated GPU compiles it for the host. No block ever waits for another.
namespace simple_trace::stats::cuda {

// The number of loads that each thread has in flight. It takes several to use the full bandwidth.
inline constexpr uint32_t kLoads = 4;
// The number of threads that add up each row of a block's totals.
inline constexpr uint32_t kLanes = 8;

__forceinline__ float infinity() {
  return __uint_as_float(0x7f800000);
}

// A block's shared memory, in which each thread has one column. The padding avoids bank conflicts
// between neighbouring rows.
struct Block {
  double reals[kReals][kThreads + kLanes];
  uint64_t words[kWords][kThreads + kLanes];
  float sketch[kSketchSize][kThreads];
  float byte_values[256];
  uint64_t sizes[kBoxAxes];
  BoxBounds bounds;
  uint32_t shared_number;
};
static_assert(kThreads == 256, "each thread works out one of the byte values");
__shared__ Block block;

// One thread's totals, in registers. The sketch's sums are in `block` instead, because they are
// indexed at run time.
struct Running {
  double reals[kReals] = {0, 0, 0, 0, 0, infinity(), -infinity()};
  uint32_t nans = 0;
  uint32_t posinfs = 0;
  uint32_t neginfs = 0;
  uint64_t hash = 0;
};

// The totals of one round of loads. They are floats because most GPUs are slow at doubles.
struct Round {
  float sum = 0;
  float squares = 0;
  float min = infinity();
  float max = -infinity();
};

template <class Bits, uint32_t kSize>
struct alignas(sizeof(Bits) * kSize) Vector {
  Bits bits[kSize];
};

__forceinline__ float widen_half(uint32_t bits) {
  const float scaled = __uint_as_float((bits & 0x7fff) << 13 | (bits & 0x8000) << 16) * 0x1p112F;
  return fabsf(scaled) < 65536 ? scaled : __uint_as_float(__float_as_uint(scaled) | 0x7f800000);
}

__forceinline__ float byte_value(Scalar scalar, uint8_t bits) {
  if (scalar == Scalar::Bool) return bits != 0 ? 1 : 0;
  if (scalar == Scalar::Int8) return static_cast<int8_t>(bits);
  return scalar == Scalar::UInt8 ? bits : decode_float8(scalar, bits);
}

// Converts a vector's bits to numbers. It branches on the format once for the whole vector.
template <class Number, class Bits, uint32_t kSize>
__forceinline__ void decode(Scalar scalar, const Vector<Bits, kSize>& vector,
                            Number (&numbers)[kSize]) {
  const auto each = [&](const auto& convert) {
#pragma unroll
    for (uint32_t i = 0; i < kSize; ++i) numbers[i] = static_cast<Number>(convert(vector.bits[i]));
  };
  if constexpr (sizeof(Bits) == 1) {
    each([](Bits bits) { return block.byte_values[bits]; });
  } else if constexpr (sizeof(Bits) == 2) {
    if (scalar == Scalar::BFloat16)
      return each([](uint32_t bits) { return __uint_as_float(bits << 16); });
    if (scalar == Scalar::Float16) return each([](Bits bits) { return widen_half(bits); });
    each([&](int bits) { return scalar == Scalar::Int16 ? static_cast<int16_t>(bits) : bits; });
  } else if constexpr (sizeof(Number) == 4) {
    each([](Bits bits) { return __uint_as_float(bits); });
  } else if constexpr (sizeof(Bits) == 4) {
    each([&](int64_t bits) { return scalar == Scalar::Int32 ? static_cast<int32_t>(bits) : bits; });
  } else {
    if (scalar == Scalar::Float64)
      return each([](Bits bits) { return __longlong_as_double(bits); });
    if (scalar == Scalar::Int64) return each([](Bits bits) { return static_cast<int64_t>(bits); });
    each([](Bits bits) { return bits; });
  }
}

template <class Number>
__forceinline__ void add_carefully(Number given, Running& running) {
  if (!(fabs(given) < infinity())) {
    running.nans += isnan(given) ? 1 : 0;
    running.posinfs += given > 0 ? 1 : 0;
    running.neginfs += given < 0 ? 1 : 0;
    return;
  }
  const double number = given;
  double(&reals)[kReals] = running.reals;
  reals[kMin] = fmin(reals[kMin], number);
  reals[kMax] = fmax(reals[kMax], number);
  if (sizeof(Number) == 8 && fabs(number) > kRangeLimit) {
    const double scaled = number * (1 / kRangeScale);
    reals[kLargeSum] += scaled;
    reals[kLargeSquares] += scaled * scaled;
    return;
  }
  const bool small = sizeof(Number) == 8 && fabs(number) < 1 / kRangeLimit;
  const double scaled = small ? number * kRangeScale : number;
  reals[kSum] += number;
  reals[kSmallSquares] += small ? scaled * scaled : 0;
  reals[kSquares] += small ? 0 : scaled * scaled;
}

// Returns false, and adds nothing, if a number is not finite or the squares leave a float's range.
template <uint32_t kSize>
__forceinline__ bool add_quickly(const float (&numbers)[kSize], Round& round) {
  Round own{numbers[0], numbers[0] * numbers[0], numbers[0], numbers[0]};
#pragma unroll
  for (uint32_t i = 1; i < kSize; ++i) {
    own.sum += numbers[i];
    own.squares += numbers[i] * numbers[i];
    own.min = fminf(own.min, numbers[i]);
    own.max = fmaxf(own.max, numbers[i]);
  }
  const bool accurate = own.squares > 0x1p-94F || (own.min == 0 && own.max == 0);
  if (!(accurate && own.squares < 0x1p120F)) return false;
  round.sum += own.sum;
  round.squares += own.squares;
  round.min = fminf(round.min, own.min);
  round.max = fmaxf(round.max, own.max);
  return true;
}

template <class Number>
__forceinline__ void add_to_sketch(Number number, uint32_t place, uint32_t key) {
  const float kept = fabs(number) < kLargestSketched ? static_cast<float>(number) : 0;
  block.sketch[(place + rotation_of(key)) % kSketchSize][threadIdx.x] +=
      __uint_as_float(__float_as_uint(kept) ^ (key >> place << 31));
}

template <class Number, class Bits, uint32_t kSize>
__forceinline__ void add_vector(const WorkItem& item, Vector<Bits, kSize> vector, uint64_t index,
                                uint64_t index_step, Round& round, Running& running) {
  if (kSize == 1 && (item.flags & WorkItem::kNegated) != 0)
    vector.bits[0] = negated_bits(item.scalar, vector.bits[0]);
  Number numbers[kSize];
  decode(item.scalar, vector, numbers);
  bool summarised = (item.flags & WorkItem::kSummarised) == 0;
  if constexpr (sizeof(Number) == 4) summarised = summarised || add_quickly(numbers, round);
  if (!summarised) {
#pragma unroll
    for (uint32_t i = 0; i < kSize; ++i) add_carefully(numbers[i], running);
  }
  if ((item.flags & WorkItem::kHashed) == 0) return;
#pragma unroll
  for (uint32_t i = 0; i < kSize; ++i)
    running.hash += hash_term(vector.bits[i], index + i * index_step);
  if ((item.flags & WorkItem::kSketched) == 0) return;
  uint32_t key = 0;
#pragma unroll
  for (uint32_t i = 0; i < kSize; ++i, index += index_step) {
    // If the vector is in logical order, it lies within one group and so needs only one key.
    if (i == 0 || index_step != 1) key = group_key(index / kSketchSize);
    add_to_sketch(numbers[i], index % kSketchSize, key);
  }
}

struct Place {
  uint64_t offset;
  uint64_t index;
};

__forceinline__ Place locate(const Launch& launch, const WorkItem& item, uint64_t position) {
  if (item.rank == 0) return {position, position};
  Place place{0, (item.flags & WorkItem::kImaginary) != 0 ? 1U : 0U};
#pragma unroll 1
  for (uint32_t a = 0; a < item.rank; ++a) {
    const Axis& axis = launch.entries[item.first_axis + a].axis;
    const uint64_t outer = a + 1 == item.rank ? 0 : position / axis.size;
    const uint64_t along = position - outer * axis.size;
    place = {place.offset + along * axis.stride, place.index + along * axis.index_step};
    position = outer;
  }
  return place;
}

// Adds the numbers at positions [begin, end) of the item's walk.
template <class Number, class Bits, uint32_t kSize, uint32_t kAtOnce>
__forceinline__ void add_range(const Launch& launch, const WorkItem& item, uint64_t begin,
                               uint64_t end, Running& running) {
  constexpr uint64_t kApart = uint64_t{kThreads} * kSize;
  const uint64_t index_step = item.rank == 0 ? 1 : launch.entries[item.first_axis].axis.index_step;
#pragma unroll 1
  for (uint64_t first = begin + uint64_t{threadIdx.x} * kSize; first < end;
       first += kAtOnce * kApart) {
    Vector<Bits, kSize> vectors[kAtOnce];
    uint64_t indexes[kAtOnce];
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      // Past the end, load the first vector again, so that there is no branch between the loads.
      const Place place =
          locate(launch, item, first + i * kApart < end ? first + i * kApart : first);
      vectors[i] =
          *reinterpret_cast<const Vector<Bits, kSize>*>(item.data + place.offset * sizeof(Bits));
      indexes[i] = place.index;
    }
    Round round;
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      if (first + i * kApart < end)
        add_vector<Number>(item, vectors[i], indexes[i], index_step, round, running);
    }
    if constexpr (sizeof(Number) == 4) {
      running.reals[kSum] += round.sum;
      running.reals[kSquares] += round.squares;
      running.reals[kMin] = fmin(running.reals[kMin], static_cast<double>(round.min));
      running.reals[kMax] = fmax(running.reals[kMax], static_cast<double>(round.max));
    }
  }
}

// How many numbers each of an item's tasks has. The last ones may have fewer, or none.
__forceinline__ uint64_t share_of(const WorkItem& item, size_t width) {
  const uint64_t round = uint64_t{kThreads} * kLoads * vector_size(width);
  return ((item.count - 1) / round / item.tasks + 1) * round;
}

template <class Number, class Bits>
__forceinline__ void add_part(const Launch& launch, const WorkItem& item, uint32_t part,
                              Running& running) {
  constexpr uint32_t kSize = vector_size(sizeof(Bits));
  const uint64_t share = share_of(item, sizeof(Bits));
  const uint64_t begin = part * share;
  if (begin >= item.count) return;
  const uint64_t end = item.count - begin < share ? item.count : begin + share;
  const uint64_t rest = (item.flags & WorkItem::kVectors) != 0 ? end - end % kSize : begin;
  add_range<Number, Bits, kSize, kLoads>(launch, item, begin, rest, running);
  add_range<Number, Bits, 1, kLoads / 2>(launch, item, rest, end, running);
}

__forceinline__ double combine(uint32_t row, double a, double b) {
  return row == kMin ? fmin(a, b) : row == kMax ? fmax(a, b) : a + b;
}

// Computes this thread's totals for one task, and stores them in its column.
__forceinline__ void fill_column(const Launch& launch, const WorkItem& item, uint32_t part) {
  const size_t width = width_of(item.scalar);
  for (auto& row : block.sketch) row[threadIdx.x] = 0;
  Running running;
  if (width == 1) {
    add_part<float, uint8_t>(launch, item, part, running);
  } else if (width == 2) {
    add_part<float, uint16_t>(launch, item, part, running);
  } else if (item.scalar == Scalar::Float32) {
    add_part<float, uint32_t>(launch, item, part, running);
  } else if (width == 4) {
    add_part<double, uint32_t>(launch, item, part, running);
  } else {
    add_part<double, uint64_t>(launch, item, part, running);
  }
#pragma unroll
  for (uint32_t row = 0; row < kReals; ++row) block.reals[row][threadIdx.x] = running.reals[row];
  block.words[kNans][threadIdx.x] = running.nans;
  block.words[kPosInfs][threadIdx.x] = running.posinfs;
  block.words[kNegInfs][threadIdx.x] = running.neginfs;
  block.words[kHash][threadIdx.x] = running.hash;
  if ((item.flags & WorkItem::kResult) != 0 &&
      (running.nans | running.posinfs | running.neginfs) != 0) {
    static_cast<volatile Counters&>(launch.scratch->counters).non_finite_op = launch.op;
    __threadfence();
  }
}

// Adds up this thread's share of the totals that other blocks have written, into its column.
__forceinline__ void gather_column(const volatile Sums* tasks, uint32_t count) {
  const uint32_t column = threadIdx.x;
#pragma unroll 1
  for (uint32_t task = column; task < count; task += kThreads) {
    const bool first = task == column;
    for (uint32_t row = 0; row < kReals; ++row) {
      const double real = tasks[task].reals[row];
      block.reals[row][column] = first ? real : combine(row, block.reals[row][column], real);
    }
    for (uint32_t row = 0; row < kWords; ++row)
      block.words[row][column] = tasks[task].words[row] + (first ? 0 : block.words[row][column]);
    for (uint32_t row = 0; row < kSketchSize; ++row)
      block.sketch[row][column] = tasks[task].sketch[row] + (first ? 0 : block.sketch[row][column]);
  }
}

// Adds columns `first`, `first + step`, ... of this thread's row into column `first`. The reals,
// the words and the sketch's sums are each handled by separate warps.
__forceinline__ void fold_row(uint32_t first, uint32_t step, uint32_t end, Sums* out) {
  constexpr uint32_t kFirstWord = 8;
  constexpr uint32_t kFirstSketch = 16;
  const auto fold = [&](auto* columns, auto* copy, const auto& add) {
    auto total = columns[first];
#pragma unroll 4
    for (uint32_t column = first + step; column < end; column += step)
      total = add(total, columns[column]);
    columns[first] = total;
    if (copy != nullptr) *copy = total;
  };
  const auto plus = [](auto a, auto b) { return a + b; };
  const uint32_t row = threadIdx.x / kLanes;
  if (row < kReals) {
    fold(block.reals[row], out != nullptr ? out->reals + row : nullptr,
         [row](double a, double b) { return combine(row, a, b); });
  } else if (const uint32_t word = row - kFirstWord; word < kWords) {
    fold(block.words[word], out != nullptr ? out->words + word : nullptr, plus);
  } else if (const uint32_t sum = row - kFirstSketch; sum < kSketchSize) {
    fold(block.sketch[sum], out != nullptr ? out->sketch + sum : nullptr, plus);
  }
}

// Writes the totals of the first `columns` columns, which are added in a fixed order.
__forceinline__ void write_totals(uint64_t columns, Sums& out, bool to_host) {
  const uint32_t end = columns < kThreads ? columns : kThreads;
  const uint32_t lane = threadIdx.x % kLanes;
  __syncthreads();
  fold_row(lane, kLanes, end, nullptr);
  __syncthreads();
  if (lane == 0) {
    fold_row(0, 1, end < kLanes ? end : kLanes, &out);
    to_host ? __threadfence_system() : __threadfence();
  }
  __syncthreads();
}

// Runs `work` on the block's first thread, and returns its result to all threads.
template <class Work>
__forceinline__ uint32_t ask_once(const Work& work) {
  if (threadIdx.x == 0) block.shared_number = work();
  __syncthreads();
  const uint32_t number = block.shared_number;
  __syncthreads();
  return number;
}

// Increments the counter, and returns true for the last of `count` callers. That caller can see
// what the others wrote, and the counter wraps back to 0.
__forceinline__ bool is_last(uint32_t& counter, uint32_t count) {
  __threadfence();
  const bool last = atomicInc(&counter, count - 1) == count - 1;
  __threadfence();
  return last;
}

template <class Number, class Bits>
__forceinline__ Number number_at(const WorkItem& item, uint64_t offset) {
  Number numbers[1];
  decode(item.scalar, reinterpret_cast<const Vector<Bits, 1>*>(item.data)[offset], numbers);
  return numbers[0];
}

// Returns what `use` makes of the number, which is a float or a double.
template <class Use>
__forceinline__ auto with_number_at(const WorkItem& item, uint64_t offset, const Use& use) {
  const size_t width = width_of(item.scalar);
  if (width == 1) return use(number_at<float, uint8_t>(item, offset));
  if (width == 2) return use(number_at<float, uint16_t>(item, offset));
  if (item.scalar == Scalar::Float32) return use(number_at<float, uint32_t>(item, offset));
  return use(width == 4 ? number_at<double, uint32_t>(item, offset)
                        : number_at<double, uint64_t>(item, offset));
}

// It tells of the totals that the block has written last.
__forceinline__ bool totals_are_finite() {
  return (block.words[kNans][0] | block.words[kPosInfs][0] | block.words[kNegInfs][0]) == 0;
}

// Most NaN and Inf lie inside the box already, and then need no atomic operation.
__forceinline__ void raise_to(unsigned long long& largest, uint64_t number) {
  if (number > static_cast<volatile unsigned long long&>(largest)) atomicMax(&largest, number);
}

// Reads one task's numbers again, and adds the places of its NaN and Inf to `bounds`.
__forceinline__ void widen_box(const Launch& launch, const WorkItem& item, uint32_t part,
                               const volatile uint64_t* sizes, BoxBounds& bounds) {
  const uint32_t own = threadIdx.x;
  if (own < kBoxAxes) {
    block.sizes[own] = sizes[own];
    block.bounds.from_start[own] = block.bounds.from_end[own] = 0;
  }
  __syncthreads();
  const uint64_t share = share_of(item, width_of(item.scalar));
  const uint64_t end = (part + 1) * share < item.count ? (part + 1) * share : item.count;
  const auto is_finite = [](auto number) { return fabs(number) < infinity(); };
#pragma unroll 1
  for (uint64_t position = part * share + own; position < end; position += kThreads) {
    if (with_number_at(item, locate(launch, item, position).offset, is_finite)) continue;
    uint64_t rest = position;
#pragma unroll 1
    for (uint32_t a = 0; a < kBoxAxes && block.sizes[a] != 0; rest /= block.sizes[a++]) {
      const uint64_t index = rest % block.sizes[a];
      raise_to(block.bounds.from_start[a], index + 1);
      raise_to(block.bounds.from_end[a], block.sizes[a] - index);
    }
  }
  __syncthreads();
  if (own < kBoxAxes) {
    raise_to(bounds.from_start[own], block.bounds.from_start[own]);
    raise_to(bounds.from_end[own], block.bounds.from_end[own]);
    __threadfence();
  }
  __syncthreads();
}

// For the item's last block. It leaves zeros for the next launch.
__forceinline__ void deliver_box(volatile BoxBounds& bounds, BoxBounds& out) {
  if (const uint32_t own = threadIdx.x; own < kBoxAxes) {
    out.from_start[own] = bounds.from_start[own];
    out.from_end[own] = bounds.from_end[own];
    bounds.from_start[own] = 0;
    bounds.from_end[own] = 0;
    __threadfence_system();
  }
  __syncthreads();
}

// Each segment of a row has a team of threads, whose size is a multiple of kRowSums. So all the
// columns of one thread go to the same sum.
__forceinline__ void write_rows(const Launch& launch, const WorkItem& item, uint32_t part) {
  const RowOutput& output = launch.entries[item.first_axis + item.rank].rows;
  const auto per_row = static_cast<uint32_t>((output.length - 1) / output.segment_length + 1);
  const uint32_t segments = static_cast<uint32_t>(item.count / output.length) * per_row;
  const uint32_t share = (segments - 1) / item.tasks + 1;
  const uint32_t end = (part + 1) * share < segments ? (part + 1) * share : segments;
  uint32_t team = kRowSums;
  while (team < kThreads && team * uint64_t{kLoads} < output.segment_length) team *= 2;
  const uint32_t member = threadIdx.x % team;
  float* sums = block.sketch[0];
#pragma unroll 1
  for (uint32_t first = part * share; first < end; first += kThreads / team) {
    const uint32_t segment = first + threadIdx.x / team;
    const uint64_t row_start = segment / per_row * output.length;
    const uint64_t begin = segment % per_row * output.segment_length;
    const uint64_t stop = output.length - begin < output.segment_length
                              ? output.length
                              : begin + output.segment_length;
    float sum = 0;
#pragma unroll 1
    for (uint64_t column = begin + member; segment < end && column < stop; column += team) {
      const float number = with_number_at(
          item, locate(launch, item, row_start + column).offset,
          [](auto any) { return fabs(any) < kLargestSketched ? static_cast<float>(any) : 0; });
      sum +=
          (group_key(column / kSketchSize) >> (column % kSketchSize) & 1) != 0 ? -number : number;
    }
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (segment < end && member < kRowSums) {
      for (uint32_t other = kRowSums; other < team; other += kRowSums)
        sum += sums[threadIdx.x + other];
      output.sums[segment * kRowSums + member] = sum;
    }
    __syncthreads();
  }
  __threadfence_system();
  __syncthreads();
}

__forceinline__ void run_task(const Launch& launch, uint32_t task) {
  uint32_t at = 0;
  for (uint32_t step = 128; step > 0; step /= 2) {
    if (at + step < launch.items && launch.entries[at + step].item.first_task <= task) at += step;
  }
  const WorkItem& item = launch.entries[at].item;  // a copy would spill registers on older GPUs
  Scratch& scratch = *launch.scratch;
  if (width_of(item.scalar) == 1) {
    block.byte_values[threadIdx.x] = byte_value(item.scalar, threadIdx.x);
    __syncthreads();
  }
  const uint32_t part = task - item.first_task;
  if ((item.flags & WorkItem::kRows) != 0) return write_rows(launch, item, part);
  ItemResult& outcome = launch.results[at];
  BoxBounds& bounds = scratch.counters.bounds[at];
  const bool is_alone = item.tasks == 1;
  fill_column(launch, item, part);
  write_totals(is_alone ? item.count : kThreads, is_alone ? outcome.sums : scratch.tasks[task],
               /*to_host=*/is_alone);
  if (!totals_are_finite()) widen_box(launch, item, part, outcome.sizes, bounds);
  if (!is_alone) {
    if (ask_once([&] { return is_last(scratch.counters.finished_tasks[at], item.tasks); }) == 0)
      return;
    gather_column(scratch.tasks + item.first_task, item.tasks);
    write_totals(item.tasks, outcome.sums, /*to_host=*/true);
  }
  if (!totals_are_finite()) deliver_box(bounds, outcome.bounds);
}

// The suspects (the op's inputs) are read only if a result is not finite. Any block that sees this
// flag takes their tasks until none is left. The block that set the flag is sure to see it, so all
// the tasks get done.
__forceinline__ uint32_t take_suspect_task(const Launch& launch) {
  if (launch.first_suspect_task == launch.tasks) return launch.tasks;
  Counters& counters = launch.scratch->counters;
  return ask_once([&] {
    return static_cast<volatile Counters&>(counters).non_finite_op == launch.op
               ? launch.first_suspect_task + atomicAdd(&counters.suspect_tasks_taken, 1U)
               : launch.tasks;
  });
}

#if __CUDA_ARCH__ < 700
#define SIMPLE_TRACE_IN_PLACE
#else
#define SIMPLE_TRACE_IN_PLACE __grid_constant__
#endif

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    simple_trace_measure(const SIMPLE_TRACE_IN_PLACE Launch launch) {
  uint32_t task = blockIdx.x < launch.first_suspect_task ? blockIdx.x : take_suspect_task(launch);
  for (; task < launch.tasks; task = take_suspect_task(launch)) run_task(launch, task);
  Counters& counters = launch.scratch->counters;
  if (threadIdx.x != 0 || (gridDim.x > 1 && !is_last(counters.finished_blocks, gridDim.x))) return;
  counters.suspect_tasks_taken = 0;
  if (launch.stamp == nullptr) return;
  __threadfence_system();
  *static_cast<volatile uint64_t*>(launch.stamp) = launch.stamp_value;
}

}  // namespace simple_trace::stats::cuda
