#pragma once

#include <cstddef>
#include <cstdint>

namespace simple_trace {

// Keeps a table from filling up with entries about things that have died. Each sweep waits until
// the table has doubled, so the cost for each entry is constant.
class Sweeper {
 public:
  // Call it before adding an entry. A cache with more than `most` living entries is emptied.
  template <class Table, class IsDead>
  void make_room(Table& table, const IsDead& is_dead, size_t most = SIZE_MAX) {
    if (table.size() < due_at_ && table.size() < most) return;
    const bool was_full = table.size() >= most;
    erase_if(table, is_dead);
    if (was_full && table.size() > most / 2) table.clear();
    due_at_ = 2 * table.size() + 64;
  }

 private:
  size_t due_at_ = 64;
};

}  // namespace simple_trace
