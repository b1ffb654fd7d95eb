#include "model/collectives.h"

#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <ranges>
#include <span>

#include "base/mix.h"
#include "event/rank_list.h"
#include "report/value_text.h"

namespace simple_trace::model {
namespace {

constexpr size_t kMostSamples = 2000;

std::optional<int64_t> number_named(const Call& call, std::string_view name) {
  for (const Value& argument : call.arguments) {
    if (argument.kind == Value::Kind::Int && argument.name.text() == name) return argument.integer;
  }
  return std::nullopt;
}

// The tensors of the argument that has the most values. All ranks must agree on those even if each
// gives or gets a part of its own size, as an all-gather allows.
std::span<const Value> payload_of(const Call& call) {
  std::span<const Value> largest;
  double most = -1;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const Value& head = call.arguments[i];
    const bool is_list = head.kind == Value::Kind::List;
    const std::span<const Value> items(&head + (is_list ? 1 : 0), is_list ? head.integer : 1);
    if (is_list) i += items.size();
    if (items.empty() || items.front().kind != Value::Kind::Tensor) continue;
    double elements = 0;
    for (const Value& item : items) elements += item.tensor.elements();
    if (elements > most) std::tie(most, largest) = std::pair(elements, items);
  }
  return largest;
}

bool shows_sizes(const Call& call, size_t ranks) {
  constexpr size_t kMostSizesShown = 16;
  return call.op->has(Fact::AllToAll) && ranks <= kMostSizesShown;
}

// How many elements an all-to-all has for each rank in its "input" or its "output". It is empty if
// that is unknown.
std::vector<int64_t> split_of(const Call& call, const std::string& side, size_t ranks) {
  std::vector<int64_t> sizes;
  const TensorInfo* whole = nullptr;
  for (const Value& head : call.arguments) {
    if (!head.name.text().starts_with(side)) continue;
    if (head.kind == Value::Kind::Tensor) whole = &head.tensor;
    for (const Value& item :
         std::span(&head + 1, head.kind == Value::Kind::List ? head.integer : 0)) {
      if (item.kind == Value::Kind::Word) return {};  // the list was cut short
      sizes.push_back(item.kind == Value::Kind::Int ? item.integer
                                                    : std::llround(item.tensor.elements()));
    }
  }
  if (whole != nullptr && !whole->shape.empty() && ranks > 0) {
    if (sizes.empty()) sizes.assign(ranks, whole->shape[0] / static_cast<int64_t>(ranks));
    for (int64_t& size : sizes) {
      for (const int64_t inner : whole->shape | std::views::drop(1))
        size = static_cast<int64_t>(static_cast<uint64_t>(size) * inner);
    }
  }
  return sizes.size() == ranks ? sizes : std::vector<int64_t>();
}

// Over all the ranks of an all-to-all, these add up to 0 if each gets what it expects.
std::optional<uint64_t> balance_of(const Call& call, std::span<const int> ranks) {
  const std::vector<int64_t> sent = split_of(call, "input", ranks.size());
  const std::vector<int64_t> expected = split_of(call, "output", ranks.size());
  if (sent.empty() || expected.empty()) return std::nullopt;
  const auto hash = [](int from, int to, int64_t size) {
    return mix(mix(mix(from + uint64_t{1}) + to) + size);
  };
  uint64_t balance = 0;
  for (size_t peer = 0; peer < ranks.size(); ++peer)
    balance += hash(call.thread.rank, ranks[peer], sent[peer]) -
               hash(ranks[peer], call.thread.rank, expected[peer]);
  return balance;
}

// Equal for calls that a backend can pair. A backend sees only flat buffers, so shapes may differ.
uint64_t signature_of(const Call& call) {
  uint64_t signature = mix(call.op->name.id());
  const auto add = [&](uint64_t word) { signature = mix(signature + word + 1); };
  add(number_named(call, "root_rank").value_or(0));
  if (call.op->has(Fact::UnevenAcrossRanks)) return signature;
  for (const Value& item : payload_of(call)) {
    add(item.tensor.dtype.id());
    add(std::bit_cast<uint64_t>(item.tensor.elements()));
  }
  return signature;
}

}  // namespace

void LatestCalls::add(const Call& call, bool keeps_arguments) {
  end_ = std::max(end_, call.group.ordinal + 1);
  last_ = call;
  if (heads_.size() == kMostKept) heads_.pop_front();
  heads_.push_back({call.op, call.thread, call.index, call.time_ns, call.where, call.group.ordinal,
                    keeps_arguments ? call.arguments : Values()});
}

std::optional<Call> LatestCalls::at(uint64_t ordinal) const {
  const auto head = std::ranges::find(heads_, ordinal, &Head::ordinal);
  if (head == heads_.end()) return std::nullopt;
  if (ordinal == last_.group.ordinal) return last_;
  return Call{.op = head->op,
              .thread = head->thread,
              .index = head->index,
              .time_ns = head->time_ns,
              .where = head->where,
              .arguments = head->arguments,
              .group = {last_.group.name, last_.group.ranks, ordinal}};
}

bool Groups::has_room_for_one(Coverage& coverage) const {
  constexpr size_t kMostGroups = 10'000;
  return has_room(all.size(), kMostGroups, "process groups", coverage);
}

void Groups::add(const Call& call, Coverage& coverage) {
  const std::pair key(call.group.name.text(), call.group.ranks.text());
  if (all.contains(key) || has_room_for_one(coverage))
    all.try_emplace(key, call.group).first->second.add(call);
}

void Groups::merge(Groups other, Coverage& coverage) {
  for (auto& [key, group] : other.all) {
    if (const auto known = all.find(key); known != all.end()) {
      known->second.merge(std::move(group));
    } else if (has_room_for_one(coverage)) {
      all.emplace(key, std::move(group));
    }
  }
}

Group::Group(const GroupUse& use) : name(use.name), ranks(decode_ranks(use.ranks.text())) {}

void Group::add(const Call& call) {
  Member& member = members[call.thread.rank];
  if (call.op->has(Fact::Sends, Fact::Receives)) return add_message(call, member);
  const uint64_t ordinal = call.group.ordinal;
  if (member.collectives.end() == 0) member.first = ordinal;
  member.has_them_all &= ordinal == member.collectives.end();
  member.collectives.add(call, shows_sizes(call, ranks.size()));
  if (Entry* entry = entry_for(ordinal); entry != nullptr && entry->sample == nullptr) {
    const uint64_t signature = signature_of(call);
    *entry = {signature, sample_for(call, signature), call.index, call.where.step};
    if (const auto balance = call.op->has(Fact::AllToAll) ? balance_of(call, ranks) : std::nullopt)
      std::tie(entry->balance, entry->ranks_in_balance) = std::pair(*balance, 1);
  }
}

void Group::merge(Group other) {
  Member& member = other.members.begin()->second;
  not_compared_ += other.dropped_;
  for (uint64_t ordinal = other.first_kept_; const Entry& theirs : other.entries_) {
    Entry* entry = theirs.sample != nullptr ? entry_for(ordinal) : nullptr;
    if (entry == nullptr) {
      not_compared_ += theirs.sample != nullptr && dropped_ > 0 ? 1 : 0;
    } else if (entry->sample == nullptr) {
      *entry = theirs;
      entry->sample = sample_for(*theirs.sample, theirs.signature);
    } else if (entry->signature != theirs.signature && !member.difference) {
      member.difference = other.first_call(ordinal);
      member.differs_from = first_call(ordinal);
    } else {
      entry->balance += theirs.balance;
      entry->ranks_in_balance += theirs.ranks_in_balance;
    }
    ++ordinal;
  }
  members.merge(other.members);
}

Group::Entry* Group::entry_for(uint64_t ordinal) {
  if (ordinal < first_kept_) return nullptr;
  if (ordinal - first_kept_ > entries_.size() + kMostKept || entries_.empty()) {
    entries_.clear();
    first_kept_ = ordinal;
  }
  // Entries stay empty for the collectives that a rank's recording has left out.
  if (ordinal - first_kept_ >= entries_.size()) entries_.resize(ordinal - first_kept_ + 1);
  for (; entries_.size() > kMostKept; ++first_kept_, ++dropped_) entries_.pop_front();
  return &entries_[ordinal - first_kept_];
}

void Group::add_message(const Call& call, Member& member) {
  const bool sends = call.op->has(Fact::Sends);
  const std::optional<int64_t> peer = number_named(call, sends ? "dst" : "src");
  if (peer && (*peer < 0 || *peer >= std::ssize(ranks))) return;
  Messages& messages = (sends ? member.sends : member.receives)[peer ? ranks[*peer] : kAnyPeer];
  // NCCL and XCCL ignore tags.
  if (call.group.ordinal != messages.calls.end() || payload_of(call).empty() || is_on_device(call))
    messages.tags.reset();
  if (messages.tags)
    *messages.tags += mix(static_cast<uint64_t>(number_named(call, "tag").value_or(0)) + 1);
  messages.calls.add(call);
}

// Past the limit, a sample has the right op and line but no arguments.
const Call* Group::sample_for(const Call& call, uint64_t signature) {
  auto key = std::tuple(call.thread, call.where.site, call.where.phase, signature);
  if (const auto found = samples_.find(key); found != samples_.end()) return &found->second;
  if (samples_.size() < kMostSamples) return &(samples_[key] = call);
  std::get<3>(key) = call.op->id;
  return &samples_.try_emplace(key, call.head()).first->second;
}

std::optional<Call> Group::first_call(uint64_t ordinal) const {
  if (ordinal < first_kept_ || ordinal - first_kept_ >= entries_.size()) return std::nullopt;
  const Entry& entry = entries_[ordinal - first_kept_];
  if (entry.sample == nullptr) return std::nullopt;
  Call call = *entry.sample;
  std::tie(call.index, call.where.step, call.group.ordinal) =
      std::tie(entry.index, entry.step, ordinal);
  return call;
}

std::optional<uint64_t> Group::first_unbalanced() const {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return entry.balance != 0 && entry.ranks_in_balance == ranks.size();
  });
  if (found == entries_.end()) return std::nullopt;
  return first_kept_ + (found - entries_.begin());
}

Call Group::call_of(int rank, uint64_t ordinal) const {
  const LatestCalls& own = members.at(rank).collectives;
  const std::optional<Call> first = first_call(ordinal);
  std::optional<Call> call = own.at(ordinal);
  if (!call) return first.value_or(own.last());
  if (call->arguments.empty() && first && first->op == call->op) call->arguments = first->arguments;
  return *call;
}

bool is_on_device(const Call& call) {
  const std::span<const Value> payload = payload_of(call);
  return !payload.empty() && payload.front().tensor.device.text() != "cpu";
}

std::string collective_text(const Call& call) {
  std::string text(call.op->name.text());
  const std::span<const Value> payload = payload_of(call);
  if (!payload.empty() && !call.op->has(Fact::UnevenAcrossRanks)) {
    text +=
        payload.size() == 1 ? " of " : fmt::format(" of {} tensors, the first ", payload.size());
    append_tensor(text, payload.front().tensor, {});
  }
  if (const auto root = number_named(call, "root_rank"))
    text += fmt::format(" with root {}", *root);
  if (const auto tag = number_named(call, "tag"); tag.value_or(0) != 0)
    text += fmt::format(" with tag {}", *tag);
  return text;
}

std::string exchange_text(const Call& call, size_t ranks) {
  if (!shows_sizes(call, ranks)) return "";
  const std::vector<int64_t> sent = split_of(call, "input", ranks);
  const std::vector<int64_t> expected = split_of(call, "output", ranks);
  if (sent.empty() || expected.empty()) return "";
  return fmt::format(", sending [{}] elements and expecting [{}]", fmt::join(sent, ","),
                     fmt::join(expected, ","));
}

std::string group_text(const Group& group) {
  if (group.name.text() == "0") return "the default process group";
  std::vector<int> sorted = group.ranks;
  std::ranges::sort(sorted);
  return fmt::format("process group {}{}", group.name.text(),
                     sorted.empty() ? "" : " (" + ranks_text(sorted) + ")");
}

}  // namespace simple_trace::model
