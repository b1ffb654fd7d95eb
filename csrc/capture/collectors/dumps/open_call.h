#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <span>
#include <vector>

#include "capture/collectors/dumps/call_snapshot.h"
#include "capture/describe/describer.h"

namespace simple_trace::capture {

// The most that is copied before an op writes in place, unless its inputs look risky, and for
// values that look deliberate. Both happen all the time in a healthy run.
inline constexpr size_t kMostRoutineBytes = 1 << 20;

// What it takes to save a running call's arguments as they were, should it turn out to be at fault.
// It is reused, so that it allocates nothing for most calls.
class OpenCall {
 public:
  void begin(const RunningCall& running, c10::ArrayRef<c10::IValue> arguments,
             std::span<const DescribedTensor> tensors);
  // Call it just before the op runs.
  void copy_targets();
  void end();

  // Whether so much would be copied that it is quicker to ask for a forecast.
  [[nodiscard]] bool wants_forecast() const;
  DumpStore::Forecast forecast = DumpStore::Forecast::Unknown;

  [[nodiscard]] const RunningCall& running() const { return *running_; }
  // Whether it is part of a compiled graph, whose kernels use the same buffers again and again.
  [[nodiscard]] bool is_compiled() const;
  // Inductor warms a CUDA graph up in a private pool, and fails if any unknown tensor stays there.
  [[nodiscard]] bool may_leave_memory_on_device() const;

  // The arguments by name. What the op has not written to is borrowed, not copied.
  [[nodiscard]] TensorSnapshot arguments(bool has_run) const;
  [[nodiscard]] OpContext op_context() const;

 private:
  // A storage that the op writes to.
  struct Target {
    const c10::Storage* storage;  // valid only until the op runs
    const c10::StorageImpl* address;
    ByteRange range;
    bool is_written;
    bool is_read;
    bool is_floating;
    bool is_wanted = false;  // as a copy
    std::optional<size_t> in_buffer{};
    std::shared_ptr<const Copy> copy{};
  };

  void find_targets(std::span<const DescribedTensor> tensors);
  void choose_targets();
  void restore(const Target& target, TensorSnapshot::Piece& piece) const;
  void take_random_state();

  const RunningCall* running_ = nullptr;
  std::vector<c10::IValue> arguments_;
  std::vector<Target> targets_;
  size_t wanted_bytes_ = 0;
  std::unique_ptr<char[]> buffer_;  // of kMostRoutineBytes
  at::Tensor random_state_;
  c10::Device random_device_ = c10::kCPU;
};

}  // namespace simple_trace::capture
