#pragma once

#include <optional>
#include <string>

#include "tree/loops.h"
#include "tree/op_line.h"

namespace simple_trace::tree {

struct TreeStyle {
  stats::Wanted stats{};
  bool timing = false;
  bool colour = false;
  bool is_live = false;  // someone is waiting for the lines
  // This call is marked, and nothing is folded.
  std::optional<CallId> marked{};
};

// Turns the parts of one thread's tree into lines of text, which it appends to `out`.
class Layout {
 public:
  static constexpr size_t kWidth = 160;

  Layout(const TreeStyle& style, const ThreadId& thread, std::string& out);

  void write(const Heading& heading, size_t level);
  // `module` is that of the heading above it, if any.
  void write(const Folded& folded, std::string_view module, size_t level);

 private:
  void write_op(const Entry& entry, std::string_view module, size_t level);
  void write_repeat(const Entry& entry, std::string_view module, size_t level);
  void write_loop(const Loop& loop, std::string_view module, size_t level);
  // What does not fit goes on in further lines.
  void write_line(const Line& line, size_t level);
  [[nodiscard]] std::string margin(size_t level) const;

  const TreeStyle& style_;
  std::string thread_;  // how its lines begin
  std::string& out_;
};

}  // namespace simple_trace::tree
