#include "model/mismatch.h"

#include <algorithm>

namespace simple_trace::model {
namespace {

using recording::ProcessExit;

bool is_in_trouble(const Rank& process) {
  return process.exit.died() || process.stopped_ns != 0 || process.is_stuck();
}

bool has_exited_well(const Rank& process) {
  return process.is_whole && process.is_done() && process.exit.kind == ProcessExit::Kind::Exited;
}

void add_to_side(Mismatch& mismatch, int rank, const std::optional<Call>& call) {
  const auto is_same = [&](const Mismatch::Side& side) {
    return side.call && call ? mismatch.text_of(*side.call) == mismatch.text_of(*call)
                             : !side.call && !call;
  };
  auto side = std::ranges::find_if(mismatch.sides, is_same);
  if (side == mismatch.sides.end()) side = mismatch.sides.insert(side, {{}, call});
  side->ranks.push_back(rank);
}

// Ranks that were traced from different moments may have numbered their collectives differently,
// because some backends count sends and receives among those that came before.
bool is_numbered_alike(const Group& group) {
  return std::ranges::all_of(group.members, [](const auto& item) {
    const Member& member = item.second;
    return member.has_them_all || (member.sends.empty() && member.receives.empty());
  });
}

std::optional<Mismatch> find_different_calls(const Group& group, const Job& job) {
  const Member* first = nullptr;
  for (const auto& [rank, member] : group.members) {
    if (member.difference &&
        (first == nullptr || member.difference->group.ordinal < first->difference->group.ordinal)) {
      first = &member;
    }
  }
  if (first == nullptr) return std::nullopt;
  Mismatch mismatch{&group, first->difference->group.ordinal, {}, false};
  for (const auto& [rank, member] : group.members) {
    if (mismatch.ordinal < member.first || mismatch.ordinal >= member.collectives.end()) continue;
    const bool differs = member.difference && member.difference->group.ordinal == mismatch.ordinal;
    add_to_side(mismatch, rank, differs ? member.difference : first->differs_from);
    mismatch.certain |= is_in_trouble(job.ranks.at(rank));
  }
  // A job that went on is at fault for certain only if one line made both calls.
  const Site& one = *first->difference->where.site;
  const Site& other = *first->differs_from->where.site;
  mismatch.certain |= one.file == other.file && one.line == other.line && is_numbered_alike(group);
  return mismatch;
}

std::optional<Mismatch> find_different_sizes(const Group& group, const Job& job) {
  const std::optional<uint64_t> ordinal = group.first_unbalanced();
  if (!ordinal) return std::nullopt;
  Mismatch mismatch{&group, *ordinal, {}, is_numbered_alike(group), /*is_of_sizes=*/true};
  for (const auto& [rank, member] : group.members) {
    // The first rank's call may stand for others like it, so its sizes are left out.
    add_to_side(mismatch, rank,
                member.collectives.at(*ordinal).value_or(group.first_call(*ordinal)->head()));
    mismatch.certain |= is_in_trouble(job.ranks.at(rank));
  }
  return mismatch;
}

std::optional<Mismatch> find_early_exit(const Group& group, const Job& job) {
  std::optional<uint64_t> ordinal;
  for (const int rank : group.ranks) {
    const auto process = job.ranks.find(rank);
    if (process != job.ranks.end() && has_exited_well(process->second))
      ordinal = std::min(ordinal.value_or(UINT64_MAX), group.end_of(rank));
  }
  if (!ordinal) return std::nullopt;
  Mismatch mismatch{&group, *ordinal, {}, false};
  for (const int rank : group.ranks) {
    const auto process = job.ranks.find(rank);
    if (process == job.ranks.end()) continue;
    if (group.end_of(rank) > *ordinal) {
      add_to_side(mismatch, rank,
                  group.first_call(*ordinal).value_or(group.members.at(rank).collectives.last()));
      mismatch.certain |= is_in_trouble(process->second);
    } else if (has_exited_well(process->second)) {
      add_to_side(mismatch, rank, std::nullopt);
    }
  }
  // If the others are well, the rank that exited was merely not traced to its end.
  return mismatch.certain ? std::optional(mismatch) : std::nullopt;
}

}  // namespace

std::vector<Mismatch> find_mismatches(const Job& job) {
  std::vector<Mismatch> mismatches;
  for (const auto& [key, group] : job.groups.all) {
    auto mismatch = find_different_calls(group, job);
    if (auto sizes = find_different_sizes(group, job);
        sizes && (!mismatch || sizes->ordinal < mismatch->ordinal))
      mismatch = std::move(sizes);
    if (!mismatch) mismatch = find_early_exit(group, job);
    if (!mismatch) continue;
    for (Mismatch::Side& side : mismatch->sides) std::ranges::sort(side.ranks);
    std::ranges::stable_sort(mismatch->sides, {}, [](const Mismatch::Side& side) {
      return std::pair(!side.call, side.ranks.size());
    });
    mismatches.push_back(*std::move(mismatch));
  }
  return mismatches;
}

}  // namespace simple_trace::model
