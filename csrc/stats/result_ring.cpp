#include "stats/result_ring.h"

#include <unistd.h>

#include <cerrno>
#include <thread>

namespace simple_trace::stats {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr size_t kAlignment = 64;  // the stamp has a cache line of its own

}  // namespace

std::optional<ResultRing::Address> ResultRing::expect(const std::shared_ptr<PendingRead>& pending,
                                                      size_t bytes) {
  pending->size_ = kAlignment + (bytes + kAlignment - 1) / kAlignment * kAlignment;
  std::unique_lock lock(mutex_);
  std::optional<size_t> place;
  while (!(place = free_place(pending->size_)) && !in_ring_.empty()) {
    const std::shared_ptr<PendingRead> oldest = in_ring_.front();
    lock.unlock();
    wait(*oldest, Wait::InOp);
    lock.lock();
    if (!oldest->settled_) break;
  }
  if (!place || !is_still_mapped()) {
    settle(*pending, in_ring_.empty() ? Gap::Unreadable : Gap::NeverArrived);
    return std::nullopt;
  }
  pending->offset_ = *place;
  in_ring_.push_back(pending);
  auto* stamp = reinterpret_cast<uint64_t*>(memory_.data() + *place);
  *stamp = 0;
  return Address{stamp, memory_.data() + *place + kAlignment};
}

std::optional<size_t> ResultRing::free_place(size_t size) {
  while (!in_ring_.empty() && look(*in_ring_.front())) in_ring_.pop_front();
  if (in_ring_.empty()) return size <= memory_.size() ? std::optional<size_t>(0) : std::nullopt;
  const size_t begin = in_ring_.front()->offset_;
  const size_t end = in_ring_.back()->offset_ + in_ring_.back()->size_;
  const bool wrapped = end <= begin;
  if (end + size <= (wrapped ? begin : memory_.size())) return end;
  return !wrapped && size <= begin ? std::optional<size_t>(0) : std::nullopt;
}

bool ResultRing::ready(PendingRead& pending) {
  if (pending.settled_) return true;
  const std::lock_guard lock(mutex_);
  return look(pending);
}

Gap ResultRing::wait(PendingRead& pending, Wait how) {
  const auto deadline = Clock::now() + patience_;
  if (!ready(pending) && (how == Wait::InOp || !stalled_) && pending.finish_stream(how))
    lose(pending, Gap::NeverArrived);
  while (!ready(pending)) {
    if (Clock::now() > deadline) stalled_ = true;
    if (stalled_) return Gap::NeverArrived;  // its space stays reserved, as it may still arrive
    std::this_thread::sleep_for(50us);
  }
  return pending.gap_;
}

void ResultRing::lose(PendingRead& pending, Gap gap) {
  const std::lock_guard lock(mutex_);
  if (!look(pending)) settle(pending, gap);
}

void ResultRing::device_failed() {
  const std::lock_guard lock(mutex_);
  for (const auto& pending : in_ring_) {
    if (!look(*pending)) settle(*pending, Gap::DeviceError);
  }
}

bool ResultRing::look(PendingRead& pending) {
  if (pending.settled_) return true;
  if (!is_still_mapped()) {
    settle(pending, Gap::NeverArrived);
    return true;
  }
  std::byte* place = memory_.data() + pending.offset_;
  if (std::atomic_ref(*reinterpret_cast<uint64_t*>(place)).load(std::memory_order_acquire) !=
      kStamp)
    return false;
  pending.unpack(place + kAlignment);
  settle(pending, Gap::None);
  stalled_ = false;
  return true;
}

// cudaDeviceReset() unmaps the ring. A reset takes far longer than a millisecond, so it is enough
// to check that often.
bool ResultRing::is_still_mapped() {
  const Clock::time_point now = Clock::now();
  if (now - mapped_at_ < 1ms) return true;
  // access() makes Linux read the memory as a path. If it is unmapped, we get EFAULT, not a crash.
  if (access(reinterpret_cast<const char*>(memory_.data()), F_OK) != 0 && errno == EFAULT)
    return false;
  mapped_at_ = now;
  return true;
}

void ResultRing::settle(PendingRead& pending, Gap gap) {
  pending.gap_ = gap;
  pending.settled_ = true;
}

}  // namespace simple_trace::stats
