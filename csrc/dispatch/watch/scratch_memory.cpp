#include "dispatch/watch/scratch_memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>

#include "base/lasting.h"

namespace simple_trace::dispatch {
namespace {

struct Scratch final : ThreadState::Part {
  static constexpr auto kSlot = ThreadState::kScratch;

  bool is_counting = false;
  ska::flat_hash_map<void*, int64_t> sizes;
  int64_t bytes = 0;
  int64_t highest = 0;
};

std::atomic<int> threads_counting{0};

Scratch* counting_scratch() {
  ThreadState* thread =
      threads_counting.load(std::memory_order_relaxed) > 0 ? ThreadState::current() : nullptr;
  return thread != nullptr && thread->part<Scratch>().is_counting ? &thread->part<Scratch>()
                                                                  : nullptr;
}

class CountingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr made = c10::GetDefaultCPUAllocator()->allocate(bytes);
    if (Scratch* scratch = counting_scratch(); scratch != nullptr && made.get() != nullptr) {
      scratch->sizes[made.get()] = static_cast<int64_t>(bytes);
      scratch->highest = std::max(scratch->highest, scratch->bytes += static_cast<int64_t>(bytes));
    }
    (void)made.compare_exchange_deleter(made.get_deleter(), release);
    return made;
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* data) {
    if (Scratch* scratch = counting_scratch()) {
      if (const auto found = scratch->sizes.find(data); found != scratch->sizes.end()) {
        scratch->bytes -= found->second;
        scratch->sizes.erase(found);
      }
    }
    c10::GetDefaultCPUAllocator()->raw_deleter()(data);
  }
};

}  // namespace

void begin_counting_scratch(ThreadState& thread) {
  if (c10::GetCPUAllocator() == c10::GetDefaultCPUAllocator()) [[unlikely]]
    c10::SetCPUAllocator(&lasting([] { return CountingAllocator(); }));
  auto& scratch = thread.part<Scratch>();
  if (!std::exchange(scratch.is_counting, true)) ++threads_counting;
  // Clearing takes as long as the table has ever been large.
  constexpr size_t kMostBuckets = 64;
  scratch.sizes.bucket_count() > kMostBuckets ? void(scratch.sizes = {}) : scratch.sizes.clear();
  scratch.bytes = scratch.highest = 0;
}

int64_t end_counting_scratch(ThreadState& thread) {
  auto& scratch = thread.part<Scratch>();
  if (!std::exchange(scratch.is_counting, false)) return 0;
  --threads_counting;
  return scratch.highest - scratch.bytes;
}

}  // namespace simple_trace::dispatch
