#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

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

// A thread's open scopes. Coroutines may set their atomic `ended` in any order and on any thread.
template <class Entry>
class OpenStack {
 public:
  void push(std::shared_ptr<Entry> entry) {
    sweeper_.make_room(entries_, [](const auto& other) { return other->ended.load(); });
    entries_.push_back(std::move(entry));
  }
  // Null if none is open.
  Entry* innermost() {
    while (!entries_.empty() && entries_.back()->ended) entries_.pop_back();
    return entries_.empty() ? nullptr : entries_.back().get();
  }

 private:
  std::vector<std::shared_ptr<Entry>> entries_;
  Sweeper sweeper_;
};

}  // namespace simple_trace
