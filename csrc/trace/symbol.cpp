#include "trace/symbol.h"

#include <deque>
#include <mutex>
#include <unordered_map>

#include "trace/process.h"

namespace simple_trace {

Symbol::Symbol(std::string_view text) {
  if (text.empty()) return;
  struct Table {
    std::deque<Entry> entries;
    std::unordered_map<std::string_view, const Entry*> by_text;
  };
  const std::lock_guard lock(process::mutex());
  // Never destroyed, like all shared state here: other threads may run ops during exit.
  static Table& table = *new Table;
  if (const auto found = table.by_text.find(text); found != table.by_text.end()) {
    entry_ = found->second;
    return;
  }
  table.entries.push_back({std::string(text), static_cast<uint32_t>(table.entries.size() + 1)});
  entry_ = &table.entries.back();
  table.by_text.emplace(entry_->text, entry_);
}

}  // namespace simple_trace
