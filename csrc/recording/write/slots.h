#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>

#include "base/own_file.h"
#include "recording/format.h"
#include "recording/manifest.h"

namespace simple_trace::recording {

// Decides where in a recording the next block goes, and keeps the file within a limit by using its
// oldest slots again. Use it under process::mutex().
class Slots {
 public:
  struct Space {
    uint64_t slot = 0;
    uint32_t start = 0;  // within the slot
  };

  // The file is new, or else a finished worker's. `slot_size` is for a new one.
  Slots(OwnFile& file, uint32_t slot_size);

  // Returns space that is zeroed.
  Space take(uint64_t limit, bool whole_slot);
  // Allocates the slot on disk up to `end`. Otherwise a full disk would be found only in the middle
  // of a record.
  void reserve(uint64_t slot, uint32_t end);
  // Call it once the block's header is in the file.
  void count_block();
  // The slot is in use up to `end`. If its thread is `done`, the rest may go to another.
  void give_back(uint64_t slot, uint32_t end, bool done);
  // For space that could not be reserved.
  void give_back_unused(Space space);
  void shrink_to(uint64_t limit);
  [[nodiscard]] bool is_idle() const { return taken_ == 0; }

  FileHeader header;
  Manifest manifest;

 private:
  [[nodiscard]] uint64_t slots_within(uint64_t limit) const;
  [[nodiscard]] uint64_t in_use() const { return count_ - free_.size(); }
  void find_age_of_inherited();
  void cut_off_free_slots();
  uint64_t blocks_in(uint64_t slot);
  uint64_t drop_oldest();
  void move(uint64_t from, uint64_t to);
  void clear(uint64_t slot);
  void set_length(uint64_t length);
  void write_header() { file_.write_at(0, &header, sizeof(header)); }

  OwnFile& file_;
  uint64_t count_ = 0;
  uint64_t taken_ = 0;
  uint64_t inherited_ = 0;              // slots that an earlier worker filled, of unknown age
  std::deque<uint64_t> closed_;         // oldest first
  std::map<uint64_t, uint32_t> spare_;  // closed slots with room left, and where that starts
  std::set<uint64_t> free_;             // empty, but before one that is taken
};

}  // namespace simple_trace::recording
