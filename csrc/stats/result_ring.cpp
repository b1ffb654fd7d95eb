#include "stats/result_ring.h"

#include <unistd.h>

#include <cerrno>
#include <thread>

namespace simple_trace::stats {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr size_t kAlignment = 64;  // the stamp has a cache line of its own
// A short kernel is over sooner than a stream can be waited for.
constexpr auto kSpinTime = 100us;

}  // namespace

std::optional<ResultRing::Address> ResultRing::expect(const std::shared_ptr<PendingRead>& pending,
                                                      size_t bytes) {
  pending->size_ = kAlignment + (bytes + kAlignment - 1) / kAlignment * kAlignment;
  std::unique_lock lock(mutex_);
  std::optional<size_t> place;
  while (!(place = place_for(*pending)) && !backlogs_.empty()) {
    const auto own = backlogs_.find(pending->stream.id);
    const std::shared_ptr<PendingRead> oldest =
        (own != backlogs_.end() ? own : backlogs_.begin())->second.reads.front();
    lock.unlock();
    const bool has_come = wait(*oldest, Wait::InOp);
    lock.lock();
    if (!has_come) break;
  }
  if (!place || !is_still_mapped()) {
    settle(*pending, backlogs_.empty() ? Gap::Unreadable : Gap::NeverArrived);
    return std::nullopt;
  }
  pending->offset_ = *place;
  next_ = *place + pending->size_;
  taken_[next_] = *place;
  Backlog& backlog = backlogs_[pending->stream.id];
  backlog.reads.push_back(pending);
  backlog.bytes += pending->size_;
  auto* stamp = reinterpret_cast<uint64_t*>(memory_.data() + *place);
  *stamp = 0;
  return Address{stamp, memory_.data() + *place + kAlignment};
}

void ResultRing::shorten_backlogs() {
  for (auto& [stream, backlog] : backlogs_) {
    for (; !backlog.reads.empty() && look(*backlog.reads.front()); backlog.reads.pop_front()) {
      backlog.bytes -= backlog.reads.front()->size_;
      backlog.is_stalled = false;
    }
  }
  std::erase_if(backlogs_, [](const auto& entry) { return entry.second.reads.empty(); });
}

std::optional<size_t> ResultRing::place_for(const PendingRead& pending) {
  shorten_backlogs();
  // A stream with a backlog leaves as much free as it holds, so there is always room for another.
  if (const auto own = backlogs_.find(pending.stream.id); own != backlogs_.end()) {
    size_t needed = own->second.bytes + 2 * pending.size_;
    for (const auto& [stream, backlog] : backlogs_) needed += backlog.bytes;
    if (needed > memory_.size()) return std::nullopt;
  }
  if (const auto place = first_gap(taken_.empty() ? 0 : next_, pending.size_)) return place;
  std::erase_if(given_up_, [&](const auto& place) {
    return is_still_mapped() && is_stamped(place.second) && taken_.erase(place.first) > 0;
  });
  return first_gap(0, pending.size_);
}

std::optional<size_t> ResultRing::first_gap(size_t from, size_t size) const {
  for (auto next = taken_.upper_bound(from); next != taken_.end() && next->second < from + size;
       ++next)
    from = next->first;
  return from + size <= memory_.size() ? std::optional(from) : std::nullopt;
}

bool ResultRing::ready(PendingRead& pending) {
  if (pending.settled_) return true;
  const std::lock_guard lock(mutex_);
  return look(pending);
}

bool ResultRing::wait(PendingRead& pending, Wait how) {
  const Clock::time_point start = Clock::now();
  std::unique_lock lock(mutex_);
  shorten_backlogs();
  if (look(pending)) return true;
  const bool was_stalled = backlogs_.at(pending.stream.id).is_stalled;
  lock.unlock();
  if (was_stalled && how == Wait::AtEnd) return false;
  if (!was_stalled && poll(pending, start + kSpinTime)) return true;
  if (pending.stream.finish(how)) lose(pending, Gap::NeverArrived);
  if (poll(pending, was_stalled ? start : start + patience_)) return true;
  lock.lock();
  if (look(pending)) return true;
  backlogs_.at(pending.stream.id).is_stalled = true;
  return false;
}

bool ResultRing::poll(PendingRead& pending, Clock::time_point until) {
  while (!ready(pending)) {
    const auto left = until - Clock::now();
    if (left <= 0s) return false;
    left > kSpinTime ? std::this_thread::sleep_for(kSpinTime / 2) : std::this_thread::yield();
  }
  return true;
}

void ResultRing::lose(PendingRead& pending, Gap gap) {
  const std::lock_guard lock(mutex_);
  give_up(pending, gap);
}

void ResultRing::device_failed() {
  const std::lock_guard lock(mutex_);
  for (const auto& [stream, backlog] : backlogs_) {
    for (const auto& pending : backlog.reads) give_up(*pending, Gap::DeviceError);
  }
}

void ResultRing::give_up(PendingRead& pending, Gap gap) {
  if (look(pending)) return;
  given_up_[pending.offset_ + pending.size_] = pending.offset_;
  settle(pending, gap);
}

bool ResultRing::look(PendingRead& pending) {
  if (pending.settled_) return true;
  if (!is_still_mapped()) {
    settle(pending, Gap::NeverArrived);
    return true;
  }
  if (!is_stamped(pending.offset_)) return false;
  pending.unpack(memory_.data() + pending.offset_ + kAlignment);
  taken_.erase(pending.offset_ + pending.size_);
  settle(pending, Gap::None);
  return true;
}

bool ResultRing::is_stamped(size_t offset) const {
  auto& stamp = *reinterpret_cast<uint64_t*>(memory_.data() + offset);
  return std::atomic_ref(stamp).load(std::memory_order_acquire) == kStamp;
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
