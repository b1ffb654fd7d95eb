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

  // The kinds of name of which a program can create any number. Each has a quota, which
  // docs/limits.md states. Beyond it, all new names are replaced by one that says so.
  enum class Kind : uint8_t {
    Label,
    Class,
    ModulePath,
    File,
    EvaluatedCode,
    SourceLine,
    Parameter,
    Thread
  };
  static Symbol from_program(Kind kind, std::string_view text);
  // Returns the symbol only if it already exists.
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

// Lets one thread look up the symbols that it uses repeatedly without taking the lock.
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
