#pragma once

#include <cstddef>
#include <cstdint>

namespace simple_trace {

// Keeps a table from filling up with entries about things that have died. Each sweep waits until
// the table has doubled, so the cost for each entry is constant.
class Sweeper {
 public:
  // Call it before adding an entry. A cache with more than `most` living entries is emptied, and
  // only then does it return true.
  template <class Table, class IsDead>
  bool make_room(Table& table, const IsDead& is_dead, size_t most = SIZE_MAX) {
    if (table.size() < due_at_ && table.size() < most) return false;
    const bool was_full = table.size() >= most;
    erase_if(table, is_dead);
    const bool is_emptied = was_full && table.size() > most / 2;
    if (is_emptied) table.clear();
    due_at_ = 2 * table.size() + 64;
    return is_emptied;
  }

 private:
  size_t due_at_ = 64;
};

}  // namespace simple_trace
