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

#include "values/figures.h"

namespace simple_trace::values {

// The totals of one op's tensors, which a device writes to host memory, followed by a stamp. It
// holds nothing of the device's, so it may be dropped at any moment.
class Parcel {
 public:
  explicit Parcel(size_t tensors) : totals(tensors) {}
  virtual ~Parcel() = default;

  // These are valid once Inbox::wait() has found no gap.
  std::vector<Totals> totals;
  bool troubled = false;  // a result is not finite, so the suspects have their totals too

  // Waits until the stream that sends it is idle. Returns false if it must not ask the device now.
  std::function<bool(Wait)> finish_stream;

 private:
  friend class Inbox;

  virtual void unpack(const std::byte* contents) = 0;

  size_t offset_ = 0;
  size_t size_ = 0;
  Gap gap_ = Gap::None;
  std::atomic<bool> settled_{false};  // it has arrived, or never will
};

// A fixed ring of host memory that a device writes parcels into. The host learns of them only by
// reading it, which is safe during a capture, after a device error and at exit.
class Inbox {
 public:
  static constexpr uint64_t kStamp = 0x5354414d50454421;
  // How long to wait for a device that cannot be asked and sends nothing.
  static constexpr std::chrono::milliseconds kPatience{5000};

  // Where the device must write a parcel. It writes kStamp last.
  struct Address {
    uint64_t* stamp;
    std::byte* contents;
  };

  explicit Inbox(std::span<std::byte> memory, std::chrono::milliseconds patience = kPatience)
      : memory_(memory), patience_(patience) {}

  // Makes room, waiting if the ring is full. Returns no address if the parcel is lost instead.
  std::optional<Address> expect(const std::shared_ptr<Parcel>& parcel, size_t bytes);
  // Whether wait() would return at once.
  bool ready(Parcel& parcel);
  Gap wait(Parcel& parcel, Wait how);
  // For a parcel that will not be sent after all.
  void lose(Parcel& parcel, Gap gap);
  // Keeps what has arrived, and gives up on the rest.
  void device_failed();

 private:
  // These need the lock.
  bool look(Parcel& parcel);
  bool is_still_mapped();
  std::optional<size_t> free_place(size_t size);
  static void settle(Parcel& parcel, Gap gap);

  std::span<std::byte> memory_;
  std::chrono::milliseconds patience_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<Parcel>> in_ring_;  // oldest first
  std::chrono::steady_clock::time_point mapped_at_;
  std::atomic<bool> stalled_{false};  // a wait has run out, and nothing has arrived since
};

}  // namespace simple_trace::values
