#include "capture/collectors/memory/scratch_memory.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>

#include "capture/collectors/stats/accelerator.h"

namespace simple_trace::capture {
namespace {

struct DeviceCounts {
  int64_t bytes;
  int64_t peak;
  int64_t frees;
  int64_t freed_bytes;
};

struct ScratchCounter final : ThreadState::Part {
  static constexpr auto kSlot = ThreadState::kScratch;

  bool is_counting = false;
  ska::flat_hash_map<void*, int64_t> sizes;
  int64_t bytes = 0;
  int64_t highest = 0;
  std::optional<DeviceCounts> on_device;  // when the call began
  SymbolCache devices;
};

std::atomic<int> threads_counting{0};

ScratchCounter* counting_scratch() {
  ThreadState* thread =
      threads_counting.load(std::memory_order_relaxed) > 0 ? ThreadState::current() : nullptr;
  // The tracer's own ops run muted.
  if (thread == nullptr || thread->is_muted()) return nullptr;
  return thread->part<ScratchCounter>().is_counting ? &thread->part<ScratchCounter>() : nullptr;
}

std::optional<DeviceCounts> counts_on(c10::Device device) {
  // A pluggable allocator raises instead.
  static std::atomic<bool> keeps_counts{true};
  auto* allocator = device.is_cuda() && device.has_index() && keeps_counts
                        ? dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()))
                        : nullptr;
  if (allocator == nullptr || !allocator->initialized()) return std::nullopt;
  const DeviceAccess access(device);
  if (access.obstacle() != stats::Gap::None) return std::nullopt;
  try {
    const auto stats = allocator->getDeviceStats(device.index());
    const auto& bytes = stats.allocated_bytes.front();
    return DeviceCounts{bytes.current, bytes.peak, stats.allocation.front().freed, bytes.freed};
  } catch (const c10::Error&) {
    keeps_counts = false;
    return std::nullopt;
  }
}

// The program may read the peak itself, so it must not be reset to measure one call.
int64_t scratch_between(const DeviceCounts& before, const DeviceCounts& after) {
  const int64_t below_peak = after.peak - after.bytes;
  if (after.peak > before.peak) return below_peak;
  return after.frees == before.frees + 1
             ? std::min(after.freed_bytes - before.freed_bytes, below_peak)
             : 0;
}

}  // namespace

void* counting_alloc_cpu(size_t bytes) {
  void* data = c10::alloc_cpu(bytes);
  if (ScratchCounter* scratch = counting_scratch(); scratch != nullptr && data != nullptr) {
    scratch->sizes[data] = static_cast<int64_t>(bytes);
    scratch->highest = std::max(scratch->highest, scratch->bytes += static_cast<int64_t>(bytes));
  }
  return data;
}

void counting_free_cpu(void* data) {
  if (ScratchCounter* scratch = counting_scratch()) {
    if (const auto found = scratch->sizes.find(data); found != scratch->sizes.end()) {
      scratch->bytes -= found->second;
      scratch->sizes.erase(found);
    }
  }
  c10::free_cpu(data);
}

void begin_counting_scratch(const RunningCall& running) {
  auto& scratch = running.thread->part<ScratchCounter>();
  scratch.on_device = running.accelerator ? counts_on(*running.accelerator) : std::nullopt;
  if (running.accelerator) return;
  if (!std::exchange(scratch.is_counting, true)) ++threads_counting;
  // Clearing takes as long as the table has ever been large.
  constexpr size_t kMostBuckets = 64;
  scratch.sizes.bucket_count() > kMostBuckets ? void(scratch.sizes = {}) : scratch.sizes.clear();
  scratch.bytes = scratch.highest = 0;
}

AllocatorReport end_counting_scratch(const RunningCall& running) {
  auto& scratch = running.thread->part<ScratchCounter>();
  if (std::exchange(scratch.is_counting, false)) {
    --threads_counting;
    return AllocatorReport{scratch.devices.of("cpu"), scratch.highest - scratch.bytes};
  }
  const auto before = std::exchange(scratch.on_device, {});
  const auto after = before && running.accelerator ? counts_on(*running.accelerator) : std::nullopt;
  if (!after) return {};
  return AllocatorReport{scratch.devices.of(running.accelerator->str()),
                         scratch_between(*before, *after), after->bytes};
}

}  // namespace simple_trace::capture
