#pragma once

#include <cstdint>
#include <string>
#include <string_view>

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

}  // namespace simple_trace
