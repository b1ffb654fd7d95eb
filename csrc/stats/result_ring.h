#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "stats/tensor_stats.h"

namespace simple_trace::stats {

// The stream on which a read is queued.
struct ReadStream {
  uint64_t id = 0;
  // Waits until it is idle. Returns false if that took too long, or if it is not safe to use the
  // device now.
  std::function<bool(Wait)> finish;
};

// The totals of one call's tensors, on their way from a device. The device writes them to host
// memory, and then writes a stamp to mark them complete. A pending read owns no device resources,
// so it can be destroyed at any time.
class PendingRead {
 public:
  explicit PendingRead(size_t tensors) : totals(tensors) {}
  virtual ~PendingRead() = default;

  // These two are valid once ResultRing::gap_of() has returned Gap::None.
  std::vector<Totals> totals;
  bool has_bad_result = false;  // a result is not finite, so the Role::Suspect inputs were read too

  ReadStream stream;

 private:
  friend class ResultRing;

  virtual void unpack(const std::byte* contents) = 0;

  size_t offset_ = 0;
  size_t size_ = 0;
  Gap gap_ = Gap::None;
  std::atomic<bool> settled_{false};  // it has arrived, or has been given up
};

// A fixed ring buffer in host memory, into which a device writes pending reads. The host detects
// their arrival just by reading that memory, which is safe during a graph capture, after a device
// error and at exit. A place is used again only once its stamp has come, and a stream that is stuck
// holds up no other.
class ResultRing {
 public:
  static constexpr uint64_t kStamp = 0x5354414d50454421;
  // No wait for a device takes longer, since the device may be waiting for the waiter.
  static constexpr std::chrono::seconds kPatience{5};

  // Where the device must write a pending read. It writes kStamp last.
  struct Address {
    uint64_t* stamp;
    std::byte* contents;
  };

  explicit ResultRing(std::span<std::byte> memory, std::chrono::milliseconds patience = kPatience)
      : memory_(memory), patience_(patience) {}

  // Reserves space for a pending read, and waits if its stream has used up its share. If there is
  // still no space, it marks the pending read as lost and returns no address.
  std::optional<Address> expect(const std::shared_ptr<PendingRead>& pending, size_t bytes);
  // Whether it has arrived, or never will.
  bool ready(PendingRead& pending);
  // Returns ready(). After one wait has timed out, a stream gets no more until it delivers again.
  bool wait(PendingRead& pending, Wait how);
  // Why it has no totals at this moment.
  Gap gap_of(PendingRead& pending) { return ready(pending) ? pending.gap_ : Gap::NeverArrived; }
  // Marks a pending read as lost, because it will not be sent after all.
  void lose(PendingRead& pending, Gap gap);
  // Keeps what has arrived, and gives up on the rest.
  void device_failed();

 private:
  // What one stream has yet to deliver.
  struct Backlog {
    std::deque<std::shared_ptr<PendingRead>> reads;  // oldest first
    size_t bytes = 0;
    bool is_stalled = false;
  };

  bool poll(PendingRead& pending, std::chrono::steady_clock::time_point until);
  // Hold mutex_ when calling the rest.
  bool look(PendingRead& pending);
  void give_up(PendingRead& pending, Gap gap);
  [[nodiscard]] bool is_stamped(size_t offset) const;
  bool is_still_mapped();
  void shorten_backlogs();
  std::optional<size_t> place_for(const PendingRead& pending);
  [[nodiscard]] std::optional<size_t> first_gap(size_t from, size_t size) const;
  static void settle(PendingRead& pending, Gap gap);

  std::span<std::byte> memory_;
  std::chrono::milliseconds patience_;
  std::mutex mutex_;
  std::map<uint64_t, Backlog> backlogs_;  // by stream; none is empty
  std::map<size_t, size_t> taken_;        // the start of each place, by its end
  std::map<size_t, size_t> given_up_;     // those of them that the device may yet write to
  size_t next_ = 0;                       // where the newest place ends
  std::chrono::steady_clock::time_point mapped_at_;
};

}  // namespace simple_trace::stats
