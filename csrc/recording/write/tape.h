#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "event/digest.h"
#include "event/where.h"

namespace simple_trace::recording {

// The calls and step-outs that a block holds so far. Programs repeat, so one of them is the model
// for the next event, and the one after it for the event after that. It is read and written in
// order, which suits the processor's cache better than a table would.
class Tape {
 public:
  struct Event {
    uint64_t key;  // stands for the op and for all of the values except their operands
    uint32_t signature;
    uint32_t place;  // the number of the location that it moved to, or 0
    uint32_t first_operand;
    uint16_t operands;
    uint8_t flags;
  };

  // Null if there is none. It is valid until the next add().
  [[nodiscard]] const Event* model() const { return model_ != size_ ? &events_[model_] : nullptr; }
  // Makes an earlier event with this key the model, if one was remembered at that location or, with
  // a null `where`, at any. Returns how far back it is, or 0.
  uint32_t seek(uint64_t key, const Where* where) {
    const uint32_t position = remembered_[index_of(key, where)];
    if (position >= size_ || events_[position].key != key) return 0;
    model_ = position;
    return size_ - position;
  }
  // Lets seek() find the event that is added next.
  void remember(uint64_t key, const Where* where) { remembered_[index_of(key, where)] = size_; }
  template <class... Fields>
  [[gnu::always_inline]] void add(Fields... fields) {
    if (size_ == capacity_) [[unlikely]]
      grow();
    // Copying a whole event from the stack would stall on the narrow stores that made it.
    events_[size_++] = {fields...};
    __builtin_prefetch(&events_[++model_ + kAhead]);
    __builtin_prefetch(&events_[size_ + kAhead]);
  }
  void clear() { size_ = model_ = 0; }

 private:
  static constexpr size_t kRemembered = 8192;
  static constexpr size_t kAhead = 4;

  [[gnu::noinline]] void grow() {
    capacity_ = 2 * capacity_ + 64;
    events_.resize(capacity_ + kAhead + 1);
  }

  static size_t index_of(uint64_t key, const Where* where) {
    if (where != nullptr)
      key = extend_hash(key, uint64_t{where->site->id} << 32 | where->node.id());
    return key % kRemembered;
  }

  std::vector<Event> events_;
  uint32_t size_ = 0;
  uint32_t capacity_ = 0;
  uint32_t model_ = 0;
  std::array<uint32_t, kRemembered> remembered_{};
};

}  // namespace simple_trace::recording
