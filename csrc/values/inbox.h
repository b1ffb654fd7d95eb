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

// The totals of one call's tensors, on their way from a device. The device writes them to host
// memory, and then writes a stamp to mark them complete. A parcel owns no device resources, so it
// can be destroyed at any time.
class Parcel {
 public:
  explicit Parcel(size_t tensors) : totals(tensors) {}
  virtual ~Parcel() = default;

  // These two are valid once Inbox::wait() has returned Gap::None.
  std::vector<Totals> totals;
  bool troubled = false;  // a result is not finite, so the Role::Suspect inputs were read too

  // Waits until the stream that sends this parcel is idle. Returns false without waiting if it is
  // not safe to use the device now.
  std::function<bool(Wait)> finish_stream;

 private:
  friend class Inbox;

  virtual void unpack(const std::byte* contents) = 0;

  size_t offset_ = 0;
  size_t size_ = 0;
  Gap gap_ = Gap::None;
  std::atomic<bool> settled_{false};  // it has arrived, or never will
};

// A fixed ring buffer in host memory, into which a device writes parcels. The host detects their
// arrival just by reading that memory, which is safe during a graph capture, after a device error
// and at exit.
class Inbox {
 public:
  static constexpr uint64_t kStamp = 0x5354414d50454421;
  // How long to poll for a parcel when it is not safe to synchronise with the device.
  static constexpr std::chrono::milliseconds kPatience{5000};

  // Where the device must write a parcel. It writes kStamp last.
  struct Address {
    uint64_t* stamp;
    std::byte* contents;
  };

  explicit Inbox(std::span<std::byte> memory, std::chrono::milliseconds patience = kPatience)
      : memory_(memory), patience_(patience) {}

  // Reserves space for a parcel, and waits if the ring is full. If there is still no space, it
  // marks the parcel as lost and returns no address.
  std::optional<Address> expect(const std::shared_ptr<Parcel>& parcel, size_t bytes);
  // Whether wait() would return at once.
  bool ready(Parcel& parcel);
  Gap wait(Parcel& parcel, Wait how);
  // Marks a parcel as lost, because it will not be sent after all.
  void lose(Parcel& parcel, Gap gap);
  // Keeps what has arrived, and gives up on the rest.
  void device_failed();

 private:
  // Hold mutex_ when calling these.
  bool look(Parcel& parcel);
  bool is_still_mapped();
  std::optional<size_t> free_place(size_t size);
  static void settle(Parcel& parcel, Gap gap);

  std::span<std::byte> memory_;
  std::chrono::milliseconds patience_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<Parcel>> in_ring_;  // oldest first
  std::chrono::steady_clock::time_point mapped_at_;
  std::atomic<bool> stalled_{false};  // a wait has timed out, and nothing has arrived since
};

}  // namespace simple_trace::values
