#include "show/trace_printer.h"

#include <algorithm>
#include <iostream>

#include "base/messages.h"
#include "session/options.h"

namespace simple_trace::cli {

bool LineLimit::add(std::string_view lines) {
  while (!lines.empty() && head_ != 0) {
    const std::string_view line = lines.substr(0, lines.find('\n') + 1);
    lines.remove_prefix(line.size());
    if (head_) --*head_;
    tail_ ? (void)last_.emplace_back(line) : (void)(std::cout << line);
    if (tail_ && last_.size() > *tail_) last_.pop_front();
  }
  return head_ != 0 && std::cout;
}

void LineLimit::end_tail() {
  tail_.reset();
  for (const std::string& line : std::exchange(last_, {})) std::cout << line;
  std::cout.flush();
}

TracePrinter::TracePrinter(const Options& options, const TextStyle& style, LineLimit& out,
                           bool is_live)
    : options_(options), style_(style), out_(out), is_live_(is_live) {}

void TracePrinter::start(const std::optional<recording::Neighbourhood>& window) {
  window_ = window;
  if (!is_tree(options_)) return;
  tree_.emplace(tree::TreeStyle{.stats = style_.details.stats,
                                .timing = style_.details.timing,
                                .colour = style_.colour,
                                .is_live = is_live_,
                                .marked = window ? std::optional(window->call) : std::nullopt},
                std::bind_front(&TracePrinter::shows, this));
}

bool TracePrinter::shows(const Call& call) {
  any_step_ |= call.where.has_step();
  if (!steps_.contains(call.where.step) || !includes_rank(options_, call.thread.rank)) return false;
  any_in_range_ = true;
  return window_ ? window_->leads_to(call) || (window_->contains(call) && filter_.shows(call))
                 : filter_.shows(call);
}

bool TracePrinter::add(const recording::ReadEvent& event) {
  using enum recording::ReadEvent::Kind;
  const Call& call = *event.call;
  if (window_ && window_->is_followed_by(call)) return false;
  if (tree_) {
    event.kind == CallInto ? tree_->begin(call) : tree_->end(call, event.returned());
    return out_.add(tree_->take());
  }
  if ((event.kind != CallInto && event.kind != StepOut) || !shows(call)) return true;
  line_.clear();
  (event.kind == CallInto ? append_call_line : append_step_out_line)(line_, call, style_);
  return out_.add(line_ += '\n');
}

bool TracePrinter::flush() {
  if (tree_) tree_->flush();
  return out_.add(tree_ ? tree_->take() : "");
}

void TracePrinter::complain(bool has_locations) const {
  for (const std::string& complaint : globs_.complaints("among the recorded ops"))
    report(complaint);
  if (has_locations && !any_step_ && !options_.steps.empty())
    report("--steps is of no use here: " + std::string(kUnknownStepsAdvice));
  else if (!any_in_range_ && !(options_.steps.empty() && options_.rank.empty()))
    report("--steps and --rank matched nothing among the recorded ops");
}

}  // namespace simple_trace::cli
