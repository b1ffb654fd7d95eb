#pragma once

#include <deque>
#include <optional>
#include <string>

#include "recording/read/whole_calls.h"
#include "report/text_trace.h"
#include "session/filter.h"
#include "session/option_syntax.h"
#include "tree/tree_printer.h"

namespace simple_trace::cli {

// Passes lines on to standard output: all of them, or only the first or the last few.
class LineLimit {
 public:
  LineLimit(std::optional<size_t> head, std::optional<size_t> tail) : head_(head), tail_(tail) {}

  // Returns whether more are wanted.
  bool add(std::string_view lines);
  // Prints the last few, and from now on every line.
  void end_tail();

 private:
  std::optional<size_t> head_;
  std::optional<size_t> tail_;
  std::deque<std::string> last_;
};

// Prints a recording's events in the format, and with the filters, that the options ask for.
class TracePrinter {
 public:
  TracePrinter(const Options& options, const TextStyle& style, LineLimit& out, bool is_live);

  // Begins another recording, of which only the calls in `window` are shown if there is one.
  void start(const std::optional<recording::Neighbourhood>& window = {});
  // Returns whether more events are wanted.
  bool add(const recording::ReadEvent& event);
  // Prints what a tree has held back, and returns whether more lines are wanted.
  bool flush();
  // Says which filters matched nothing.
  void complain(bool has_locations) const;

 private:
  bool shows(const Call& call);

  const Options& options_;
  TextStyle style_;
  LineLimit& out_;
  bool is_live_;
  Globs globs_{options_};
  Filter filter_{globs_};
  StepRange steps_ = parse_steps(options_.steps);
  std::optional<recording::Neighbourhood> window_;
  std::optional<tree::TreePrinter> tree_;
  std::string line_;
  bool any_in_range_ = false;
  bool any_step_ = false;
};

}  // namespace simple_trace::cli
