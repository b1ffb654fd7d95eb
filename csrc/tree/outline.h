#pragma once

#include <unordered_map>
#include <unordered_set>

#include "tree/layout.h"

namespace simple_trace::tree {

// Puts one thread's ops under their headings, and folds the headings that repeat earlier ones.
//
// A heading is held back while its entries are those with which an earlier one began. As soon as
// they are not, it is printed with all that it holds, so anything new appears at once.
class Outline {
 public:
  Outline(const TreeStyle& style, const ThreadId& thread, std::string& out)
      : style_(style), layout_(style, thread, out) {}

  void add(std::shared_ptr<Entry> op);
  // Closes every heading, and prints all that was held back.
  void flush();

 private:
  struct Level {
    Entry summary{.ops = 0};  // what its heading will be as an entry, once that is complete
    size_t entries = 0;
    bool is_new = false;
    // While it has a single op, which will share the line of its module.
    std::shared_ptr<Entry> only_op{};
    LoopFolder loops{};
    std::vector<Folded> unprinted{};
  };
  struct Original {
    std::string title;
    uint64_t rates;
    int64_t step;
  };

  void close();
  void add_entry(std::shared_ptr<Entry> entry, bool is_printed);
  // Prints the headings down to the innermost one, and what they have held back.
  void reveal();
  void print(size_t depth);
  [[nodiscard]] std::string_view module_at(size_t depth) const;

  const TreeStyle& style_;
  Layout layout_;
  std::vector<Level> open_{1};  // the first has no heading
  size_t printed_ = 1;          // how many of those have been printed
  std::vector<Heading> headings_;
  int64_t step_ = 0;
  int64_t printed_ns_ = 0;
  // By the hashes of the entries so far, and of all the entries.
  std::unordered_set<uint64_t> beginnings_;
  std::unordered_map<uint64_t, Original> originals_;
};

}  // namespace simple_trace::tree
