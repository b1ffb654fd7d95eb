#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "stats/tensor_stats.h"

namespace simple_trace::stats {

// The totals of one call's tensors, on their way from a device. The device writes them to host
// memory, and then writes a stamp to mark them complete. A pending read owns no device resources,
// so it can be destroyed at any time.
class PendingRead {
 public:
  explicit PendingRead(size_t tensors) : totals(tensors) {}
  virtual ~PendingRead() = default;

  // These two are valid once ResultRing::wait() has returned Gap::None.
  std::vector<Totals> totals;
  bool has_bad_result = false;  // a result is not finite, so the Role::Suspect inputs were read too

  // Waits until the stream that sends this pending read is idle. Returns false without waiting if
  // it is not safe to use the device now.
  std::function<bool(Wait)> finish_stream;

 private:
  friend class ResultRing;

  virtual void unpack(const std::byte* contents) = 0;

  size_t offset_ = 0;
  size_t size_ = 0;
  Gap gap_ = Gap::None;
  std::atomic<bool> settled_{false};  // it has arrived, or never will
};

// A fixed ring buffer in host memory, into which a device writes pending reads. The host detects
// their arrival just by reading that memory, which is safe during a graph capture, after a device
// error and at exit.
class ResultRing {
 public:
  static constexpr uint64_t kStamp = 0x5354414d50454421;
  // How long to poll for a pending read when it is not safe to synchronise with the device.
  static constexpr std::chrono::milliseconds kPatience{5000};

  // Where the device must write a pending read. It writes kStamp last.
  struct Address {
    uint64_t* stamp;
    std::byte* contents;
  };

  explicit ResultRing(std::span<std::byte> memory, std::chrono::milliseconds patience = kPatience)
      : memory_(memory), patience_(patience) {}

  // Reserves space for a pending read, and waits if the ring is full. If there is still no space,
  // it marks the pending read as lost and returns no address.
  std::optional<Address> expect(const std::shared_ptr<PendingRead>& pending, size_t bytes);
  // Whether wait() would return at once.
  bool ready(PendingRead& pending);
  Gap wait(PendingRead& pending, Wait how);
  // Marks a pending read as lost, because it will not be sent after all.
  void lose(PendingRead& pending, Gap gap);
  // Keeps what has arrived, and gives up on the rest.
  void device_failed();

 private:
  // Hold mutex_ when calling these.
  bool look(PendingRead& pending);
  bool is_still_mapped();
  std::optional<size_t> free_place(size_t size);
  static void settle(PendingRead& pending, Gap gap);

  std::span<std::byte> memory_;
  std::chrono::milliseconds patience_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<PendingRead>> in_ring_;  // oldest first
  std::chrono::steady_clock::time_point mapped_at_;
  std::atomic<bool> stalled_{false};  // a wait has timed out, and nothing has arrived since
};

}  // namespace simple_trace::stats
