#include "base/symbol.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <memory_resource>
#include <mutex>
#include <unordered_set>

#include "base/coverage.h"
#include "base/leaked_singleton.h"
#include "base/messages.h"
#include "base/process.h"

namespace simple_trace {
namespace {

struct Quota {
  size_t most;
  size_t most_bytes;
  std::string_view what;  // empty if running out is not worth a message
  std::string_view placeholder;
  size_t count = 0;
  size_t bytes = 0;
};

// In the order of Symbol::Kind. Use them under process::mutex().
constinit Quota quotas[] = {{50'000, 2 << 20, "labels", "(too many labels)"},
                            {5'000, 1 << 20, "classes", "(class)"},
                            {200'000, 16 << 20, "module paths", "(too many modules)"},
                            {20'000, 4 << 20, "source files", "(too many files)"},
                            {5'000, 1 << 20, "names of evaluated code", "<evaluated code>"},
                            {20'000, 2 << 20, "lines in notebook cells", "(text not kept)"},
                            {200'000, 16 << 20, "parameter names", "(too many parameters)"},
                            {20'000, 1 << 20, "", "(too many threads):"}};

}  // namespace

// Use it under process::mutex().
struct Symbol::Table {
  struct Hash {
    size_t operator()(const Entry& entry) const noexcept {
      return std::hash<std::string_view>{}(entry.text);
    }
  };

  std::pmr::monotonic_buffer_resource texts;
  std::unordered_set<Entry, Hash> entries;
};

std::optional<Symbol> Symbol::find(std::string_view text) {
  Symbol symbol;
  if (text.empty()) return symbol;
  const std::lock_guard lock(process::mutex());
  const auto& entries = leaked_singleton<Table>().entries;
  const auto found = entries.find({text, 0});
  if (found == entries.end()) return std::nullopt;
  symbol.entry_ = &*found;
  return symbol;
}

Symbol::Symbol(std::string_view text) {
  const std::lock_guard lock(process::mutex());
  if (const auto known = find(text)) {
    *this = *known;
    return;
  }
  auto& table = leaked_singleton<Table>();
  auto* copy = static_cast<char*>(table.texts.allocate(text.size() + 1, 1));
  *std::ranges::copy(text, copy).out = '\0';
  const auto id = static_cast<uint32_t>(table.entries.size() + 1);
  entry_ = &*table.entries.insert({{copy, text.size()}, id}).first;
}

Symbol Symbol::from_program(Kind kind, std::string_view text) {
  const std::lock_guard lock(process::mutex());
  if (const auto known = find(text)) return *known;
  Quota& quota = quotas[static_cast<size_t>(kind)];
  if (quota.count < quota.most && quota.bytes + text.size() <= quota.most_bytes) {
    ++quota.count;
    quota.bytes += text.size();
    return Symbol(text);
  }
  if (!quota.what.empty() && !find(quota.placeholder)) {
    const std::string message =
        fmt::format("the program has more {} than the tracer keeps; the rest show as {}",
                    quota.what, quota.placeholder);
    // Only parameters are matched by their names. The other names are merely shown.
    if (kind == Kind::Parameter) {
      lose_in_process(message);
    } else {
      report_later(message);
      skip_in_process(Coverage::kAllRules, message);
    }
  }
  return Symbol(quota.placeholder);
}

}  // namespace simple_trace
