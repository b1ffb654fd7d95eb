#include "tree/outline.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

#include "base/clock.h"
#include "event/digest.h"

namespace simple_trace::tree {
namespace {

constexpr size_t kMostRemembered = 1 << 20;
// A live loop is summed up so often, to show that the program is still running.
constexpr int64_t kLongestSilenceNs = 10'000'000'000;

bool returns_tensor(const Call& call) {
  return std::ranges::count(call.results, Value::Kind::Tensor, &Value::kind) > 0;
}

}  // namespace

std::string_view Outline::module_at(size_t depth) const {
  const std::optional<Heading>& heading = open_[depth].summary.heading;
  return heading && heading->kind == Heading::Kind::Module ? heading->name : "";
}

void Outline::add(std::shared_ptr<Entry> op) {
  const Call& call = op->whole.call;
  find_headings(call.where, headings_);
  size_t kept = 1;
  while (kept < open_.size() && kept <= headings_.size() &&
         open_[kept].summary.heading == headings_[kept - 1]) {
    ++kept;
  }
  while (open_.size() > kept) close();
  step_ = call.where.step;
  for (const Heading& heading : std::span(headings_).subspan(kept - 1)) {
    Entry& summary = open_.emplace_back().summary;
    summary.hashes.exact = static_cast<uint64_t>(heading.kind);
    summary.heading = heading;
    summary.first_op = op;
  }
  const bool has_input = std::ranges::any_of(call.arguments, is_activation);
  const bool has_output = returns_tensor(call);
  for (Level& level : open_) {
    if (has_input && !level.summary.input) level.summary.input = op;
    if (has_output) level.summary.output = op;
  }
  add_entry(std::move(op), /*is_printed=*/false);
}

void Outline::add_entry(std::shared_ptr<Entry> entry, bool is_printed) {
  Level& level = open_.back();
  Entry& summary = level.summary;
  summary.ops += entry->ops;
  summary.troubles |= entry->troubles;
  summary.hashes.exact = extend_hash(summary.hashes.exact + 1, entry->hashes.exact);
  summary.hashes.rates = extend_hash(summary.hashes.rates, entry->hashes.rates);
  if (beginnings_.size() == kMostRemembered) {
    beginnings_.clear();
    originals_.clear();
  }
  if (summary.heading) level.is_new |= beginnings_.insert(summary.hashes.exact).second;

  const bool is_module = summary.heading && summary.heading->kind == Heading::Kind::Module;
  const bool has_failed = (entry->troubles & Entry::kHasFailure) != 0;
  if (++level.entries == 1 && is_module && !entry->heading && !has_failed) {
    level.only_op = std::move(entry);
    return;
  }
  if (is_printed) {
    level.loops.add_printed(std::move(entry));
  } else {
    for (auto next : {std::exchange(level.only_op, nullptr), std::move(entry)}) {
      if (!next) continue;
      style_.marked ? (void)level.unprinted.emplace_back(std::move(next))
                    : level.loops.add(std::move(next), level.unprinted);
    }
  }
  if (level.is_new || style_.marked) reveal();
  if (printed_ < open_.size()) return;
  if (style_.is_live && now_ns() - printed_ns_ > kLongestSilenceNs)
    level.loops.end_summary(level.unprinted);
  print(open_.size() - 1);
}

void Outline::close() {
  const size_t depth = open_.size() - 1;
  const std::string_view module = module_at(depth);
  const std::string_view name_in_parent = name_below(module_at(depth - 1), module);
  if (std::shared_ptr<Entry> op = std::move(open_.back().only_op)) {
    open_.pop_back();
    op->add_name(name_in_parent);
    return add_entry(std::move(op), /*is_printed=*/false);
  }
  const Heading heading = *open_.back().summary.heading;
  const Hashes hashes = open_.back().summary.hashes;
  const auto [found, is_first] =
      originals_.try_emplace(hashes.exact, heading.title(), hashes.rates, step_);
  const Original& original = found->second;
  if (is_first) reveal();
  const bool is_printed = printed_ > depth;
  if (is_printed) {
    open_.back().loops.flush(open_.back().unprinted);
    print(depth);
    --printed_;
  }
  auto entry = std::make_shared<Entry>(std::move(open_.back().summary));
  open_.pop_back();
  entry->has_other_rates = hashes.rates != original.rates;
  const bool has_same_title = original.title == heading.title();
  entry->original = original.step == step_ && has_same_title ? "its earlier call"
                    : original.step == step_ || heading.kind == Heading::Kind::Step ? original.title
                    : has_same_title ? fmt::format("step {}", original.step)
                                     : fmt::format("{} of step {}", original.title, original.step);
  entry->hashes.loose = hashes.exact;
  entry->add_name(module.empty() ? heading.name : name_in_parent);
  add_entry(std::move(entry), is_printed);
}

void Outline::reveal() {
  for (; printed_ < open_.size(); ++printed_) {
    Level& parent = open_[printed_ - 1];
    if (parent.only_op) parent.loops.add(std::move(parent.only_op), parent.unprinted);
    parent.loops.flush(parent.unprinted);
    print(printed_ - 1);
    layout_.write(*open_[printed_].summary.heading, printed_ - 1);
  }
}

void Outline::print(size_t depth) {
  std::vector<Folded>& unprinted = open_[depth].unprinted;
  for (const Folded& folded : unprinted) layout_.write(folded, module_at(depth), depth);
  if (style_.is_live && !unprinted.empty()) printed_ns_ = now_ns();
  unprinted.clear();
}

void Outline::flush() {
  while (open_.size() > 1) close();
  open_.front().loops.flush(open_.front().unprinted);
  print(0);
}

}  // namespace simple_trace::tree
