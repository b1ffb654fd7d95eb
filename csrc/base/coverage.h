#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace simple_trace {

// The account of what was not seen. Whatever drops, skips or gives up adds to one, and a verdict is
// clean only if its account has no loss. Texts are clauses with no full stop.
class Coverage {
 public:
  struct Skip {
    std::string rule;
    std::string reason;

    bool operator==(const Skip&) const = default;
  };
  static constexpr std::string_view kAllRules = "all";

  // Evidence that was asked for is missing. Say what, and how to get it.
  void lose(std::string_view what);
  // The user chose not to record something, or a rule cannot see it even in a healthy run.
  void skip(std::string_view rule, std::string_view reason);
  void skip(std::string_view reason) { skip(kAllRules, reason); }
  void add(const Coverage& other);

  // Neither list has repeats, and each is bounded.
  [[nodiscard]] std::span<const std::string> losses() const { return losses_; }
  [[nodiscard]] std::span<const Skip> skips() const { return skips_; }
  [[nodiscard]] size_t size() const { return losses_.size() + skips_.size(); }
  // A sentence about the losses, if there are any.
  [[nodiscard]] std::optional<std::string> incomplete() const;

 private:
  std::vector<std::string> losses_;
  std::vector<Skip> skips_;
};

// A table that refuses new entries loses evidence. One that is emptied and fills again is a window,
// which only delays a finding.
std::string table_was_full(size_t most, std::string_view what);
std::string table_was_emptied(size_t most, std::string_view what);

// Call it for an entry that is to be added, because a refusal is noted as a loss.
inline bool has_room(size_t entries, size_t most, std::string_view what, Coverage& coverage) {
  if (entries < most) [[likely]]
    return true;
  coverage.lose(table_was_full(most, what));
  return false;
}

template <class Table>
void empty_if_full(Table& table, size_t most, std::string_view what, Coverage& coverage) {
  if (table.size() < most) [[likely]]
    return;
  table.clear();
  coverage.skip(table_was_emptied(most, what));
}

// For code that knows no session, such as a table that the whole process shares. What it adds
// counts for every session from then on. The caller may hold a lock.
void lose_in_process(std::string_view what);
void skip_in_process(std::string_view rule, std::string_view reason);
// Use it under process::mutex().
const Coverage& process_coverage();
// It is called, under that lock, whenever that account has grown.
void listen_to_process_coverage(void (*listener)());

}  // namespace simple_trace
