#include "recording/write/slots.h"

#include <algorithm>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

namespace simple_trace::recording {
namespace {

// With a single slot, starting a new block would erase all of the earlier calls.
constexpr uint64_t kFewestSlots = 2;

}  // namespace

Slots::Slots(OwnFile& file, uint32_t slot_size) : file_(file) {
  FileHeader found;
  file.read_at(0, &found, sizeof(found));
  if (found.magic != kMagic || found.version != kVersion || !found.is_sound() ||
      found.length < found.slot_offset(0) || found.length > file.size()) {
    header.slot_size = slot_size;
    set_length(header.slot_offset(0));
    write_manifest(file, manifest);
    return;
  }
  header = found;
  if (auto inherited = read_manifest(file)) {
    manifest = *std::move(inherited);
  } else {
    manifest.coverage.lose("the file of an earlier worker was damaged");
  }
  const uint64_t filled = header.length - header.slot_offset(0);
  inherited_ = count_ = (filled + header.slot_size - 1) / header.slot_size;
  if (const uint32_t end = filled % header.slot_size; end != 0 && end <= header.slot_size / 4 * 3)
    spare_[count_ - 1] = end;
}

uint64_t Slots::slots_within(uint64_t limit) const {
  return std::max(kFewestSlots,
                  (limit - std::min(limit, header.slot_offset(0))) / header.slot_size);
}

void Slots::find_age_of_inherited() {
  std::vector<std::pair<int64_t, uint64_t>> by_age;
  for (uint64_t slot = 0; slot < inherited_; ++slot) {
    BlockHeader first;
    file_.read_at(header.slot_offset(slot), &first, sizeof(first));
    by_age.emplace_back(first.state != 0 ? first.time_ns : 0, slot);
  }
  std::ranges::sort(by_age);
  for (const auto& [time_ns, slot] : by_age) closed_.push_back(slot);
  inherited_ = 0;
}

Slots::Space Slots::take(uint64_t limit, bool whole_slot) {
  if (count_ == inherited_ && taken_ == 0) find_age_of_inherited();
  shrink_to(limit);
  Space space{count_};
  if (!whole_slot && !spare_.empty()) {
    std::tie(space.slot, space.start) = *spare_.rbegin();
    spare_.erase(space.slot);
    const auto closed = std::ranges::find(closed_ | std::views::reverse, space.slot);
    if (closed != closed_.rend()) closed_.erase(std::prev(closed.base()));
  } else if (in_use() >= slots_within(limit) && !closed_.empty()) {
    space.slot = drop_oldest();
  } else if (!free_.empty()) {
    space.slot = free_.extract(free_.begin()).value();
  }
  count_ = std::max(count_, space.slot + 1);
  ++taken_;
  return space;
}

void Slots::reserve(uint64_t slot, uint32_t end) {
  file_.reserve(header.slot_offset(slot), end);
  header.length = std::max(header.length, header.slot_offset(slot) + end);
  write_header();
}

void Slots::count_block() {
  ++header.blocks;
  write_header();
}

void Slots::give_back_unused(Space space) {
  --taken_;
  if (space.start > 0) {
    closed_.push_back(space.slot);
  } else {
    free_.insert(space.slot);
  }
  cut_off_free_slots();
}

void Slots::give_back(uint64_t slot, uint32_t end, bool done) {
  --taken_;
  closed_.push_back(slot);
  if (done && end <= header.slot_size / 4 * 3) spare_[slot] = end;
  if (done && slot + 1 == count_) set_length(header.slot_offset(slot) + end);
}

void Slots::shrink_to(uint64_t limit) {
  const uint64_t target = slots_within(limit);
  if (count_ <= target || closed_.empty() || (in_use() <= target && closed_.back() < target))
    return;
  while (in_use() > target && !closed_.empty()) free_.insert(drop_oldest());
  for (uint64_t& slot : closed_) {
    if (slot < target || free_.empty() || *free_.begin() > slot) continue;
    const uint64_t lower = free_.extract(free_.begin()).value();
    move(slot, lower);
    free_.insert(std::exchange(slot, lower));
  }
  cut_off_free_slots();
}

void Slots::cut_off_free_slots() {
  while (free_.erase(count_ - 1) > 0) --count_;
  set_length(std::min(header.length, header.slot_offset(count_)));
}

uint64_t Slots::blocks_in(uint64_t slot) {
  uint64_t count = 0;
  BlockHeader block;
  for (uint64_t at = header.slot_offset(slot); at + sizeof(block) <= header.slot_offset(slot + 1);
       at += block.extent(), ++count) {
    if (file_.read_at(at, &block, sizeof(block)) < sizeof(block) || block.state == 0) break;
  }
  return count;
}

uint64_t Slots::drop_oldest() {
  const uint64_t slot = closed_.front();
  closed_.pop_front();
  spare_.erase(slot);
  header.overwritten += blocks_in(slot);
  write_header();  // first, or else a reader would take the gap for damage
  clear(slot);
  return slot;
}

// A crash in the middle leaves the blocks in one place or in both, and readers allow for that.
void Slots::move(uint64_t from, uint64_t to) {
  constexpr size_t kState = sizeof(BlockHeader::state);
  std::string bytes(header.slot_size, '\0');
  file_.read_at(header.slot_offset(from), bytes.data(), bytes.size());
  file_.write_at(header.slot_offset(to) + kState, &bytes[kState], bytes.size() - kState);
  file_.write_at(header.slot_offset(to), bytes.data(), kState);
  clear(from);
  if (const auto spare = spare_.extract(from)) spare_[to] = spare.mapped();
}

void Slots::clear(uint64_t slot) {
  static char zeros[kMaxSlotSize];
  const uint64_t offset = header.slot_offset(slot);
  file_.write_at(offset, zeros, std::min<uint64_t>(header.slot_size, header.length - offset));
}

void Slots::set_length(uint64_t length) {
  header.length = length;
  write_header();
  file_.resize(length);
}

}  // namespace simple_trace::recording
