#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "recording/read/reader.h"

namespace simple_trace::recording {

// Yields an item for each of a recording's calls, in the order they began, although a call is
// complete only when it ends. `Fill` makes the item from that last event, and returns its weight.
// To bound memory, a call that stays open while later ones pile up past `most_weight` is yielded
// when it ends.
template <typename Item, size_t (*Fill)(Item&, const ReadEvent&)>
class InOrder {
 public:
  // With `ids`, the calls' tensors are numbered.
  InOrder(Reader& reader, size_t most_weight, TensorIds* ids = nullptr)
      : reader_(reader), most_weight_(most_weight), ids_(ids) {}

  // It is valid until the next call, and null at the end.
  Item* next() {
    while (true) {
      if (first_ < end_ && held_[first_].weight > 0) {
        weight_ -= held_[first_].weight;
        return &held_[first_++].item;
      }
      if (weight_ > most_weight_) {
        ++first_;
        continue;
      }
      const ReadEvent* event = reader_.next();
      if (event == nullptr) return nullptr;
      if (ids_ != nullptr) number_tensors(*event, *ids_);
      if (event->stream >= open_.size()) open_.resize(event->stream + 1);
      std::vector<uint64_t>& open = open_[event->stream];
      if (event->kind == ReadEvent::Kind::CallInto) {
        make_room();
        open.push_back(first_serial_ + end_);
        held_[end_++].weight = 0;
        continue;
      }
      const uint64_t serial = open.back();
      open.pop_back();
      if (serial < first_serial_ + first_) {
        Fill(overtaken_, *event);
        return &overtaken_;
      }
      Slot& slot = held_[serial - first_serial_];
      weight_ += slot.weight = Fill(slot.item, *event);
    }
  }

 private:
  struct Slot {
    size_t weight = 0;  // 0 while its call is open
    Item item;
  };

  void make_room() {
    if (first_ == end_ || (end_ == held_.size() && 2 * first_ > end_)) {
      std::swap_ranges(held_.data() + first_, held_.data() + end_, held_.data());
      first_serial_ += first_;
      end_ -= std::exchange(first_, 0);
    }
    if (end_ == held_.size()) held_.emplace_back();
  }

  Reader& reader_;
  size_t most_weight_;
  TensorIds* ids_;
  size_t weight_ = 0;
  std::vector<Slot> held_;  // reused, so that their buffers are too
  size_t first_ = 0;
  size_t end_ = 0;
  uint64_t first_serial_ = 0;                // of held_[0], among all the calls
  std::vector<std::vector<uint64_t>> open_;  // the serials of each stream's open calls
  Item overtaken_;
};

}  // namespace simple_trace::recording
