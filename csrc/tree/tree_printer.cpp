#include "tree/tree_printer.h"

#include <algorithm>

namespace simple_trace::tree {
namespace {

constexpr size_t kMostOutlines = 256;
constexpr size_t kMostNested = 100'000;

// Outside a module, a label or an optimizer's step is a heading already.
bool only_marks_heading(const Call& call) {
  return call.op->has(Fact::Bookkeeping) && call.where.site->module.empty();
}

}  // namespace

void TreePrinter::begin(const Call& call) {
  ids_.begin(call);
  sweeper_.make_room(open_, [](const auto& thread) { return thread.second.empty(); });
  const bool is_shown = shows_(call) && !is_kernels_helper(call) && !only_marks_heading(call);
  open_[call.thread].push_back(is_shown ? std::make_shared<Entry>() : nullptr);
}

void TreePrinter::end(const Call& call, bool returned) {
  ids_.end(call);
  auto& open = open_[call.thread];
  std::shared_ptr<Entry> entry = std::move(open.back());
  open.pop_back();
  if (!entry) return;
  entry->whole = {call, returned};
  entry->finish_op();
  const auto is_shown = [](const auto& call) { return call != nullptr; };
  const auto outer = std::ranges::find_if(open.rbegin(), open.rend(), is_shown);
  if (outer == open.rend()) return outline_of(call).add(std::move(entry));
  if ((*outer)->nested.size() < kMostNested || entry->troubles != 0) {
    (*outer)->nested.push_back(std::move(entry));
  } else {
    ++(*outer)->nested_left_out;
  }
}

// Autograd runs a device's backward pass on a thread of its own, while the caller waits.
Outline& TreePrinter::outline_of(const Call& call) {
  if (outlines_.size() > kMostOutlines && !outlines_.contains(call.thread)) {
    flush();
    outlines_.clear();
    last_forward_.clear();
  }
  Outline*& last = last_forward_[{call.thread.pid, call.thread.rank}];
  const bool is_backward =
      call.where.phase == Phase::Backward || call.where.phase == Phase::Recompute;
  if (is_backward && last != nullptr && !outlines_.contains(call.thread)) return *last;
  Outline& own = outlines_.try_emplace(call.thread, style_, call.thread, text_).first->second;
  // A thread that loads data never trains.
  if (last == nullptr || !call.where.site->module.empty()) last = &own;
  return own;
}

void TreePrinter::flush() {
  for (auto& [thread, outline] : outlines_) outline.flush();
}

}  // namespace simple_trace::tree
