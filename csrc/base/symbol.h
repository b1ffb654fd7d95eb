#pragma once

#include <cstdint>
#include <optional>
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

  // Names that a program can make up without end. Each kind has a quota, which docs/limits.md
  // states. Past it, new names share one that says so.
  enum class Kind : uint8_t { Label, Class, ModulePath, File, EvaluatedCode };
  static Symbol from_program(Kind kind, std::string_view text);
  // Only if it has been made before.
  static std::optional<Symbol> find(std::string_view text);

  [[nodiscard]] std::string_view text() const { return entry_ != nullptr ? entry_->text : ""; }
  // Small and dense; 0 is the empty string.
  [[nodiscard]] uint32_t id() const { return entry_ != nullptr ? entry_->id : 0; }
  [[nodiscard]] bool empty() const { return entry_ == nullptr; }
  bool operator==(const Symbol&) const = default;

 private:
  struct Entry {
    std::string_view text;
    uint32_t id;

    bool operator==(const Entry& other) const { return text == other.text; }
  };
  struct Table;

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
  Symbol of_class(std::string_view name) {
    if (const auto found = symbols_.find(name); found != symbols_.end()) return found->second;
    return of(Symbol::from_program(Symbol::Kind::Class, name).text());
  }

 private:
  std::unordered_map<std::string_view, Symbol> symbols_;
};

}  // namespace simple_trace
