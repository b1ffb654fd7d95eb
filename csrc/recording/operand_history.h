#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace simple_trace::recording {

// The latest operands of a block, from which its writer and its reader each predict the next. An
// operand is expected to repeat the one as far back as the corresponding operand of the model did.
// The reader keeps whole operands as `Item`, and the writer only a hash of each.
template <class Item>
class OperandHistory {
 public:
  static constexpr uint32_t kWindow = 1 << 16;

  // The position that the next one gets.
  [[nodiscard]] uint32_t end() const { return end_; }
  [[nodiscard]] bool reaches(uint64_t distance) const {
    return distance - 1 < std::min(end_, kWindow);
  }
  [[nodiscard]] const Item& back(uint32_t distance) const { return at(end_ - distance).item; }
  // If the model's operand was new, it is expected to come again itself.
  [[nodiscard]] uint32_t predicted_distance(uint32_t position_in_model) const {
    const uint32_t distance = at(position_in_model).distance;
    return distance != 0 ? distance : end_ - position_in_model;
  }

  // Call it before adding that many.
  void make_room(size_t count) {
    if (end_ + count > grows_at_) [[unlikely]]
      grow(count);
  }
  // `distance` is 0 for a new one.
  void add(const Item& item, uint32_t distance) {
    Slot& slot = ring_[end_++ % kWindow];
    slot.item = item;
    slot.distance = distance;
  }
  // For the operands that follow this position.
  void prefetch(uint32_t position) const {
    __builtin_prefetch(ring_.data() + (position + 8) % kWindow);
  }
  // A new number is written as its difference from the last new storage, which is usually near it.
  uint64_t difference_of(uint64_t number) {
    const uint64_t difference = number - last_storage_;
    note_number(number);
    return difference;
  }
  uint64_t number_of(uint64_t difference) {
    const uint64_t number = last_storage_ + difference;
    note_number(number);
    return number;
  }
  void clear() { last_storage_ = end_ = 0; }
  [[nodiscard]] size_t bytes() const { return ring_.capacity() * sizeof(Slot); }

 private:
  struct Slot {
    Item item;
    uint32_t distance;
  };

  [[nodiscard]] const Slot& at(uint32_t position) const { return ring_[position % kWindow]; }

  void note_number(uint64_t number) {
    constexpr uint64_t kLowestFloat = uint64_t{1} << 52;  // but for 0 and subnormal ones
    if (number != 0 && number < kLowestFloat) last_storage_ = number;
  }
  [[gnu::noinline]] void grow(size_t count) {
    ring_.resize(std::min<size_t>(kWindow, 2 * (end_ + count)));
    grows_at_ = ring_.size() < kWindow ? ring_.size() : SIZE_MAX;
  }

  std::vector<Slot> ring_;
  size_t grows_at_ = 0;
  uint64_t last_storage_ = 0;
  uint32_t end_ = 0;
};

}  // namespace simple_trace::recording
