#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>

namespace simple_trace {

// An interned string: cheap to copy and compare, and valid until the process ends. Making one takes
// a lock, so code that runs for every op keeps the symbols it needs.
class Symbol {
 public:
  Symbol() = default;
  explicit Symbol(std::string_view text);

  [[nodiscard]] std::string_view text() const {
    return entry_ != nullptr ? std::string_view(entry_->text) : "";
  }
  // Small and dense; 0 is the empty string.
  [[nodiscard]] uint32_t id() const { return entry_ != nullptr ? entry_->id : 0; }
  [[nodiscard]] bool empty() const { return entry_ == nullptr; }
  bool operator==(const Symbol&) const = default;

 private:
  struct Entry {
    std::string text;
    uint32_t id;
  };

  const Entry* entry_ = nullptr;
};

// One thread's way to the symbols of texts that it meets again and again.
class SymbolCache {
 public:
  Symbol of(std::string_view text) {
    if (const auto found = symbols_.find(text); found != symbols_.end()) return found->second;
    const Symbol made(text);
    return symbols_[made.text()] = made;
  }
  [[nodiscard]] bool contains(std::string_view text) const { return symbols_.contains(text); }
  [[nodiscard]] size_t size() const { return symbols_.size(); }

 private:
  std::unordered_map<std::string_view, Symbol> symbols_;
};

}  // namespace simple_trace
