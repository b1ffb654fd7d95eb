#pragma once

#include <deque>
#include <functional>
#include <map>
#include <variant>
#include <vector>

#include "tree/entry.h"

namespace simple_trace::tree {

// The rounds of a loop after its first, and all that was different in them.
struct Loop {
  struct Range {
    double least;
    double most;
  };

  size_t period = 0;  // in entries
  uint64_t rounds = 0;
  bool has_headings = false;
  unsigned troubles = 0;
  EntryPtr model{};  // the last entry of the first round
  EntryPtr first{};
  EntryPtr last{};
  std::string first_name{};  // of the headings, modules or parameters that it went through
  std::string last_name{};
  std::vector<std::vector<int64_t>> sizes{};  // shapes, and other lists of integers
  std::map<std::pair<std::string_view, std::string_view>, Range> numbers{};  // by op and argument
  bool has_other_rates = false;
};

using Folded = std::variant<EntryPtr, Loop>;

// Folds the entries under one heading wherever they repeat those just before them. It holds an
// entry back only for as long as that may be a part of such a repeat.
class LoopFolder {
 public:
  // Each appends to `out` what has become final.
  void add(EntryPtr entry, std::vector<Folded>& out);
  void flush(std::vector<Folded>& out);
  // Ends the summary of a loop that is still going on.
  void end_summary(std::vector<Folded>& out);
  // For an entry that the caller has printed itself, after a flush.
  void add_printed(EntryPtr entry);

 private:
  void match(std::vector<Folded>& out);
  void release_first(std::vector<Folded>& out);
  void fold_round(std::vector<Folded>& out);

  std::vector<EntryPtr> history_;
  std::vector<uint64_t> hashes_;  // of the history, side by side so that they are quick to search
  std::deque<EntryPtr> held_;
  size_t matched_ = 0;           // how many of the held entries fit all of `periods_`
  std::vector<size_t> periods_;  // in rising order
  Loop loop_;
};

}  // namespace simple_trace::tree
