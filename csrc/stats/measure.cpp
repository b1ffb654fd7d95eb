#include "stats/measure.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <vector>

#include "base/fault_guard.h"
#include "stats/box.h"

namespace simple_trace::stats {
namespace {

constexpr auto kBlock = static_cast<int64_t>(kBlockSize);
// Tasks have a fixed size and are added up in order, so the thread count cannot affect rounding.
constexpr int64_t kTaskSize = 16 * kBlock;
constexpr int64_t kMaxTasks = 1024;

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
  for (int64_t i = 0; pass.negated && i < count; ++i)
    buffer[i] = negated_bits(pass.scalar, buffer[i]);
}

void add_rotated(const SketchRows& rows, Sketch& sketch) {
  std::array<float, 2 * kSketchSize> unwrapped{};
  for (size_t rotation = 0; rotation < kSketchSize; ++rotation) {
    for (size_t place = 0; place < kSketchSize; ++place)
      unwrapped[rotation + place] += rows.by_rotation[rotation][place];
  }
  for (size_t i = 0; i < kSketchSize; ++i) sketch[i] += unwrapped[i] + unwrapped[i + kSketchSize];
}

template <class Bits>
Totals measure_range(const Pass& pass, const Kernels& kernels, int64_t begin, int64_t end) {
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
    if (pass.wanted.summary) kernels.summarise(pass.scalar, block, count, totals);
    if (!pass.wanted.hash) continue;
    pass.walk.for_each_run(begin, count, [&](const Walk::Run& run) {
      const int64_t index = pass.first_index + run.index;
      totals.hash += kernels.hash(pass.scalar, block, run.count, index, run.index_step);
      if (pass.wanted.sketch)
        kernels.sketch(pass.scalar, block, run.count, index, run.index_step, rows);
      block += run.count * sizeof(Bits);
    });
  }
  if (pass.wanted.sketch) add_rotated(rows, totals.sketch);
  return totals;
}

void run_tasks(ParallelFor parallel_for, int64_t count, const std::function<void(int64_t)>& task) {
  if (parallel_for != nullptr && count > 1) return parallel_for(count, task);
  for (int64_t i = 0; i < count; ++i) task(i);
}

// `faulted` is null for memory that needs no guard.
Totals run(const Pass& pass, ParallelFor parallel_for, const Kernels& kernels,
           std::atomic<bool>* faulted) {
  const auto unguarded = [&](int64_t begin, int64_t end) {
    return with_bits_type(pass.scalar, [&](auto zero) {
      return measure_range<decltype(zero)>(pass, kernels, begin, end);
    });
  };
  const auto range = [&](int64_t begin, int64_t end) {
    if (faulted == nullptr) return unguarded(begin, end);
    Totals totals;
    if (!*faulted && !try_reading(/*may_be_gone=*/true, [&] { totals = unguarded(begin, end); }))
      *faulted = true;
    return totals;
  };
  const int64_t count = pass.walk.count();
  if (count <= kTaskSize) return range(0, count);

  const int64_t task_size = kTaskSize * ((count - 1) / (kTaskSize * kMaxTasks) + 1);
  const int64_t tasks = (count - 1) / task_size + 1;
  std::vector<Totals> parts(tasks);
  run_tasks(parallel_for, tasks, [&](int64_t i) {
    parts[i] = range(i * task_size, std::min(count, (i + 1) * task_size));
  });
  Totals totals;
  for (const Totals& part : parts) totals.add(part);
  return totals;
}

// Whole short rows, or a part of one long row, make a block.
template <class Bits>
void add_to_rows(const Pass& pass, const Kernels& kernels, int64_t length, int64_t first_row,
                 std::span<RowSums> rows) {
  alignas(64) Bits buffer[kBlockSize];
  const int64_t rows_in_block = std::max<int64_t>(1, kBlock / length);
  for (int64_t row = 0; row < std::ssize(rows); row += rows_in_block) {
    const auto some = rows.subspan(row, std::min(rows_in_block, std::ssize(rows) - row));
    for (int64_t column = 0; column < length; column += kBlock) {
      const int64_t begin = (first_row + row) * length + column;
      const int64_t columns = std::min(kBlock, length - column);
      if (!pass.walk.dense()) gather(pass, begin, columns * std::ssize(some), buffer);
      const void* block = pass.walk.dense() ? pass.data + begin * sizeof(Bits)
                                            : reinterpret_cast<const char*>(buffer);
      kernels.add_to_rows(pass.scalar, block, columns, column, some);
    }
  }
}

// A row is never shared between tasks, so the thread count cannot affect rounding.
std::shared_ptr<Rows> measure_rows(const StridedView& view, ParallelFor parallel_for,
                                   const Kernels& kernels) {
  auto rows = std::make_shared<Rows>(count_rows(view));
  const int64_t length = view.sizes.back();
  const int64_t rows_in_task = std::max<int64_t>(1, kTaskSize / length);
  with_logical_pass(view, [&](const Pass& pass) {
    run_tasks(parallel_for, (std::ssize(*rows) - 1) / rows_in_task + 1, [&](int64_t task) {
      const int64_t first = task * rows_in_task;
      const auto some =
          std::span(*rows).subspan(first, std::min(rows_in_task, std::ssize(*rows) - first));
      with_bits_type(view.scalar, [&](auto zero) {
        add_to_rows<decltype(zero)>(pass, kernels, length, first, some);
      });
    });
  });
  return rows;
}

}  // namespace

Totals measure(const StridedView& view, Wanted wanted, ParallelFor parallel_for,
               const Kernels& kernels) {
  Totals totals;
  std::atomic<bool> faulted{false};
  for_each_pass(view, wanted, [&](const Pass& pass) {
    Totals part = run(pass, parallel_for, kernels, view.may_be_gone ? &faulted : nullptr);
    if (faulted) throw MemoryGone();
    if (pass.repeats > 1) part.repeat(pass.repeats);
    totals.add(part);
  });
  if (wanted.box && !totals.all_finite()) totals.box = find_box(view);
  if (wanted.rows) totals.rows = measure_rows(view, parallel_for, kernels);
  return totals;
}

std::optional<Totals> totals_of_zeros(int64_t count, Wanted wanted) {
  if (wanted.rows) return std::nullopt;
  Totals totals;
  totals.add_zeros(count);
  if (wanted.hash) totals.hash = static_cast<uint64_t>(count) * kTermOfZero;
  return totals;
}

}  // namespace simple_trace::stats
