#include "values/measure.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "values/walk.h"

namespace simple_trace::values {
namespace {

constexpr auto kBlock = static_cast<int64_t>(kBlockSize);
// Tasks have a fixed size and are added up in order, so the thread count cannot affect rounding.
constexpr int64_t kTaskSize = 16 * kBlock;
constexpr int64_t kMaxTasks = 1024;

// Numbers to be read in one walk, all with the same sign.
struct Pass {
  const char* data;
  Scalar scalar;
  bool negated;
  int64_t first_index;
  Wanted wanted;
  const Walk& walk;
  const Kernels& kernels;
};

template <class Bits>
void negate(Scalar scalar, Bits* numbers, int64_t count) {
  constexpr auto kSign = static_cast<Bits>(Bits{1} << (8 * sizeof(Bits) - 1));
  for (int64_t i = 0; i < count; ++i) {
    numbers[i] = static_cast<Bits>(is_floating(scalar) ? numbers[i] ^ kSign : 0 - numbers[i]);
  }
}

template <class Bits>
void gather(const Pass& pass, int64_t begin, int64_t count, Bits* buffer) {
  constexpr auto kWidth = static_cast<int64_t>(sizeof(Bits));
  Bits* next = buffer;
  pass.walk.for_each_run(begin, count, [&](const Walk::Run& run) {
    const char* source = pass.data + run.offset * kWidth;
    if (run.stride == 1) {
      std::memcpy(next, source, run.count * kWidth);
    } else {
      for (int64_t i = 0; i < run.count; ++i) {
        std::memcpy(next + i, source + i * run.stride * kWidth, kWidth);
      }
    }
    next += run.count;
  });
  if (pass.negated) negate(pass.scalar, buffer, count);
}

void add_turned(const SketchRows& rows, Sketch& sketch) {
  std::array<float, 2 * kSketchSize> unwrapped{};
  for (size_t turn = 0; turn < kSketchSize; ++turn) {
    for (size_t place = 0; place < kSketchSize; ++place)
      unwrapped[turn + place] += rows.by_turn[turn][place];
  }
  for (size_t i = 0; i < kSketchSize; ++i) sketch[i] += unwrapped[i] + unwrapped[i + kSketchSize];
}

template <class Bits>
Totals measure_range(const Pass& pass, int64_t begin, int64_t end) {
  Totals totals;
  alignas(64) Bits buffer[kBlockSize];
  SketchRows rows;
  if (pass.wanted.sketch) rows = {};
  for (; begin < end; begin += kBlock) {
    const int64_t count = std::min(kBlock, end - begin);
    const char* block = reinterpret_cast<const char*>(buffer);
    if (pass.walk.dense() && !pass.negated) {
      block = pass.data + begin * sizeof(Bits);
    } else {
      gather(pass, begin, count, buffer);
    }
    if (pass.wanted.summary) pass.kernels.summarise(pass.scalar, block, count, totals);
    if (!pass.wanted.hash) continue;
    pass.walk.for_each_run(begin, count, [&](const Walk::Run& run) {
      const int64_t index = pass.first_index + run.index;
      totals.hash += pass.kernels.hash(pass.scalar, block, run.count, index, run.index_step);
      if (pass.wanted.sketch)
        pass.kernels.sketch(pass.scalar, block, run.count, index, run.index_step, rows);
      block += run.count * sizeof(Bits);
    });
  }
  if (pass.wanted.sketch) add_turned(rows, totals.sketch);
  return totals;
}

Totals run(const Pass& pass, ParallelFor parallel_for) {
  const auto range = [&pass](int64_t begin, int64_t end) {
    return with_bits_type(
        pass.scalar, [&](auto zero) { return measure_range<decltype(zero)>(pass, begin, end); });
  };
  const int64_t count = pass.walk.count();
  if (count <= kTaskSize) return range(0, count);

  const int64_t task_size = kTaskSize * ((count - 1) / (kTaskSize * kMaxTasks) + 1);
  const int64_t tasks = (count - 1) / task_size + 1;
  std::vector<Totals> parts(tasks);
  const auto task = [&](int64_t i) {
    parts[i] = range(i * task_size, std::min(count, (i + 1) * task_size));
  };
  if (parallel_for != nullptr) {
    parallel_for(tasks, task);
  } else {
    for (int64_t i = 0; i < tasks; ++i) task(i);
  }
  Totals totals;
  for (const Totals& part : parts) totals.add(part);
  return totals;
}

Totals measure_once(const StridedView& view, Wanted wanted, ParallelFor parallel_for,
                    const Kernels& kernels) {
  const int64_t parts = view.complex ? 2 : 1;
  // The halves of a conjugated element differ in sign, so they take a pass each.
  const bool split = view.complex && view.conjugated;
  Walk walk;
  if (view.complex && !split) walk.add({.size = 2, .stride = 1, .index_step = wanted.hash ? 1 : 0});
  int64_t index_step = wanted.hash ? parts : 0;
  int64_t repeats = 1;
  for (size_t d = view.sizes.size(); d-- > 0;) {
    if (view.strides[d] == 0 && !wanted.hash) {
      repeats *= view.sizes[d];
    } else {
      walk.add({view.sizes[d], view.strides[d] * parts, index_step});
    }
    index_step *= view.sizes[d];
  }
  walk.simplify();

  const auto* data = static_cast<const char*>(view.data);
  Totals totals = run({data, view.scalar, view.negated, 0, wanted, walk, kernels}, parallel_for);
  if (split) {
    data += width_of(view.scalar);
    totals.add(run({data, view.scalar, !view.negated, 1, wanted, walk, kernels}, parallel_for));
  }
  if (repeats > 1) totals.repeat(repeats);
  return totals;
}

}  // namespace

Totals measure(const StridedView& view, Wanted wanted, ParallelFor parallel_for,
               const Kernels& kernels) {
  if (std::ranges::find(view.sizes, 0) != view.sizes.end()) return {};
  const bool broadcast = std::ranges::find(view.strides, 0) != view.strides.end();
  if (!broadcast || !wanted.summary || !wanted.hash) {
    return measure_once(view, wanted, parallel_for, kernels);
  }
  // A summary reads repeated numbers once, a hash every time. Apart, asking for the hash cannot
  // change the summary's rounding.
  Totals totals = measure_once(view, {.summary = true}, parallel_for, kernels);
  const Totals every =
      measure_once(view, {.hash = true, .sketch = wanted.sketch}, parallel_for, kernels);
  totals.hash = every.hash;
  totals.sketch = every.sketch;
  return totals;
}

}  // namespace simple_trace::values
