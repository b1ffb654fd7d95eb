#include "model/waits.h"

#include <algorithm>

#include "base/leaked_singleton.h"
#include "model/mismatch.h"

namespace simple_trace::model {
namespace {

using recording::ProcessExit;

// A rank's unmatched calls. Collectives, and messages on a device, complete in order, so the first
// of those holds up the rest. A message on the CPU may rightly stay unmatched for long, so the rank
// is taken to wait in one only if that is its last.
class Unmatched {
 public:
  void add_in_order(Wait first, int64_t last_ns) {
    if (first.for_ranks.empty()) return;
    last_in_order_ns_ = std::max(last_in_order_ns_, last_ns);
    if (!in_order_ || first.call.time_ns < in_order_->call.time_ns) in_order_ = std::move(first);
  }
  void add_message_on_cpu(Wait last) {
    if (!message_ || message_->call.time_ns < last.call.time_ns) message_ = std::move(last);
  }
  [[nodiscard]] const std::optional<Wait>& likeliest() const {
    return message_ && message_->call.time_ns >= last_in_order_ns_ ? message_ : in_order_;
  }

 private:
  std::optional<Wait> in_order_;
  int64_t last_in_order_ns_ = 0;
  std::optional<Wait> message_;
};
using UnmatchedByRank = std::map<int, Unmatched>;

const Member& member_in(const Group& group, int rank) {
  const auto found = group.members.find(rank);
  return found != group.members.end() ? found->second : leaked_singleton([] { return Member(); });
}

// The members about whose last calls the recordings leave no doubt.
std::vector<int> known_members(const Group& group, const Job& job) {
  std::vector<int> known = group.ranks;
  for (const auto& [rank, member] : group.members) known.push_back(rank);
  std::ranges::sort(known);
  known.erase(std::ranges::unique(known).begin(), known.end());
  std::erase_if(known, [&](int rank) {
    const auto process = job.ranks.find(rank);
    return process == job.ranks.end() || process->second.exit.kind == ProcessExit::Kind::Untraced;
  });
  return known;
}

// Adds the messages in `own` that `peers` has not matched, if there are any.
void add_messages(const Group& group, const Messages& own, int rank, int peer,
                  const std::map<int, Messages>& peers, Unmatched& unmatched) {
  const auto theirs = peers.find(rank);
  const uint64_t matched = theirs != peers.end() ? theirs->second.calls.end() : 0;
  const bool has_other_tags = theirs != peers.end() && matched == own.calls.end() && own.tags &&
                              theirs->second.tags && own.tags != theirs->second.tags;
  if (matched >= own.calls.end() && !has_other_tags) return;
  const Call& last = own.calls.last();
  if (!is_on_device(last)) return unmatched.add_message_on_cpu({&group, last, {peer}});
  unmatched.add_in_order({&group, own.calls.at(matched).value_or(last), {peer}}, last.time_ns);
}

void add_messages(const Group& group, std::span<const int> known, int rank, Unmatched& unmatched) {
  const Member& member = member_in(group, rank);
  const bool receives_from_any = member.receives.contains(kAnyPeer);
  for (const auto& [peer, received] : member.receives) {
    if (!receives_from_any && std::ranges::binary_search(known, peer))
      add_messages(group, received, rank, peer, member_in(group, peer).sends, unmatched);
  }
  for (const auto& [peer, sent] : member.sends) {
    const auto& receives = member_in(group, peer).receives;
    if (!receives.contains(kAnyPeer) && std::ranges::binary_search(known, peer))
      add_messages(group, sent, rank, peer, receives, unmatched);
  }
}

void add_collective(const Group& group, int rank, uint64_t ordinal, std::vector<int> for_ranks,
                    UnmatchedByRank& all) {
  all[rank].add_in_order({&group, group.call_of(rank, ordinal), std::move(for_ranks)},
                         member_in(group, rank).collectives.last().time_ns);
}

void add_calls_in(const Group& group, const Job& job, UnmatchedByRank& all) {
  const std::vector<int> known = known_members(group, job);
  uint64_t matched = UINT64_MAX;
  for (const int rank : known) matched = std::min(matched, group.end_of(rank));
  std::map<uint64_t, std::vector<int>> behind;  // for each collective, the ranks that lack it
  for (const auto& [rank, member] : group.members) {
    add_messages(group, known, rank, all[rank]);
    const uint64_t first = std::max(matched, member.first);
    if (first >= member.collectives.end()) continue;
    const auto [laggards, is_new] = behind.try_emplace(first);
    for (const int other : is_new ? std::span(known) : std::span<const int>()) {
      if (group.end_of(other) <= first) laggards->second.push_back(other);
    }
    add_collective(group, rank, first, laggards->second, all);
  }
}

// Ranks that have made different calls wait for each other, though none is behind.
void add_calls_in(const Mismatch& mismatch, UnmatchedByRank& all) {
  for (const Mismatch::Side& side : mismatch.sides) {
    std::vector<int> others;
    for (const Mismatch::Side& other : mismatch.sides) {
      if (&other != &side) others.insert(others.end(), other.ranks.begin(), other.ranks.end());
    }
    std::ranges::sort(others);
    for (const int rank : side.call ? std::span(side.ranks) : std::span<const int>())
      add_collective(*mismatch.group, rank, mismatch.ordinal, others, all);
  }
}

}  // namespace

Waits find_waits(const Job& job) {
  UnmatchedByRank all;
  for (const auto& [key, group] : job.groups.all) add_calls_in(group, job, all);
  for (const Mismatch& mismatch : find_mismatches(job)) {
    if (mismatch.certain) add_calls_in(mismatch, all);
  }
  Waits waits;
  for (const auto& [rank, unmatched] : all) {
    if (const auto& wait = unmatched.likeliest()) waits.emplace(rank, *wait);
  }
  return waits;
}

}  // namespace simple_trace::model
