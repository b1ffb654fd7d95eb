#include "tree/loops.h"

#include <algorithm>

#include "tree/op_line.h"

namespace simple_trace::tree {
namespace {

constexpr size_t kLongestPeriod = 256;
// A summary of fewer entries would save nothing.
constexpr uint64_t kFewestFolded = 3;
// A summary with so many ends, so that a loop in which every shape is new takes bounded memory.
constexpr size_t kMostSizes = 64;

std::string name_of(const Entry& entry) {
  if (entry.heading) return entry.heading->title();
  const Call& call = entry.whole.call;
  if (const Symbol module = call.where.site->module; !module.empty())
    return std::string(module.text());
  for (const Value& argument : call.arguments) {
    if (const Symbol name = argument.tensor.parameter; !name.empty())
      return std::string(short_name(name.text(), ""));
  }
  return "";
}

std::vector<int64_t> integers_in(std::span<const Value> list) {
  std::vector<int64_t> integers;
  for (const Value& item : list.subspan(1)) {
    if (item.kind == Value::Kind::Int) integers.push_back(item.integer);
  }
  return integers;
}

void note_sizes(const std::vector<int64_t>& before, const std::vector<int64_t>& now, Loop& loop) {
  if (now != before && std::ranges::count(loop.sizes, now) == 0) loop.sizes.push_back(now);
}

void note_number(const Op& op, const Value& before, const Value& now, Loop& loop) {
  const auto number = [](const Value& value) {
    return value.kind == Value::Kind::Int ? static_cast<double>(value.integer) : value.real;
  };
  const double changed = number(now);
  if (!(changed < number(before) || changed > number(before))) return;
  Loop::Range& range =
      loop.numbers.try_emplace({op.name_without_overload(), now.name.text()}, changed, changed)
          .first->second;
  range = {std::min(range.least, changed), std::max(range.most, changed)};
}

void note_changes(const Call& call, Values Call::* member, const Call& earlier, Loop& loop) {
  const Values& before = earlier.*member;
  const Values& now = call.*member;
  for (size_t i = 0, j = 0; i < before.size() && j < now.size();) {
    const auto old = value_with_items(before, i);
    const auto fresh = value_with_items(now, j);
    note_sizes(integers_in(old), integers_in(fresh), loop);
    for (size_t k = 0; k < std::min(old.size(), fresh.size()); ++k) {
      note_sizes(old[k].tensor.shape, fresh[k].tensor.shape, loop);
      const Value::Kind kind = fresh[k].kind;
      const bool is_number = kind == Value::Kind::Float || (kind == Value::Kind::Int && k == 0);
      if (is_number && member == &Call::arguments) note_number(*call.op, old[k], fresh[k], loop);
    }
    i += old.size();
    j += fresh.size();
  }
}

}  // namespace

void LoopFolder::add(EntryPtr entry, std::vector<Folded>& out) {
  held_.push_back(std::move(entry));
  match(out);
}

void LoopFolder::flush(std::vector<Folded>& out) {
  while (!held_.empty()) {
    release_first(out);
    match(out);
  }
  end_summary(out);
  loop_.period = 0;
}

void LoopFolder::match(std::vector<Folded>& out) {
  while (matched_ < held_.size()) {
    const uint64_t hash = held_[matched_]->hashes.loose;
    const auto fails = [&](size_t period) {
      return hashes_[hashes_.size() - period + matched_] != hash;
    };
    if (matched_ == 0 && loop_.period != 0) {
      periods_ = {loop_.period};
    } else if (matched_ == 0) {
      periods_.clear();
      for (size_t period = 1; period <= std::min(hashes_.size(), kLongestPeriod); ++period) {
        if (!fails(period)) periods_.push_back(period);
      }
    }
    std::erase_if(periods_, fails);
    if (periods_.empty()) {
      release_first(out);
    } else if (++matched_ == periods_.front()) {
      fold_round(out);
    }
  }
}

// If that ends a loop, the entry may still begin a round of another.
void LoopFolder::release_first(std::vector<Folded>& out) {
  matched_ = 0;
  end_summary(out);
  if (std::exchange(loop_.period, 0) != 0) return;
  out.emplace_back(held_.front());
  add_printed(std::move(held_.front()));
  held_.pop_front();
}

void LoopFolder::fold_round(std::vector<Folded>& out) {
  loop_.period = std::exchange(matched_, 0);
  if (loop_.rounds++ == 0) {
    loop_.model = history_.back();
    loop_.first = held_.front();
  }
  for (size_t i = 0; i < loop_.period; ++i) {
    const Entry& before = *history_[history_.size() - loop_.period];
    const Entry& now = *(loop_.last = held_.front());
    loop_.troubles |= now.troubles;
    loop_.has_headings |= now.heading.has_value();
    const bool has_other_rates = now.hashes.rates != before.hashes.rates;
    if (now.heading) {
      loop_.has_other_rates |= has_other_rates;
    } else if (has_other_rates || now.hashes.exact != before.hashes.exact) {
      for (const auto member : {&Call::arguments, &Call::results})
        note_changes(now.whole.call, member, before.whole.call, loop_);
    }
    if (std::string name = name_of(now); !name.empty()) {
      if (loop_.first_name.empty()) loop_.first_name = name;
      loop_.last_name = std::move(name);
    }
    add_printed(std::move(held_.front()));
    held_.pop_front();
  }
  if (loop_.sizes.size() >= kMostSizes) end_summary(out);
}

void LoopFolder::end_summary(std::vector<Folded>& out) {
  if (loop_.rounds == 0) return;
  Loop ended = std::exchange(loop_, {.period = loop_.period});
  const uint64_t folded = ended.rounds * ended.period;
  if (folded >= kFewestFolded) return (void)out.emplace_back(std::move(ended));
  out.insert(out.end(), history_.end() - static_cast<ptrdiff_t>(folded), history_.end());
}

void LoopFolder::add_printed(EntryPtr entry) {
  if (history_.size() == 2 * kLongestPeriod) {
    history_.erase(history_.begin(), history_.begin() + kLongestPeriod);
    hashes_.erase(hashes_.begin(), hashes_.begin() + kLongestPeriod);
  }
  hashes_.push_back(entry->hashes.loose);
  history_.push_back(std::move(entry));
}

}  // namespace simple_trace::tree
