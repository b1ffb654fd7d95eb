#include "rules/ranks/mismatches.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

#include "event/rank_list.h"
#include "report/report.h"

namespace simple_trace::analysis::ranks {
namespace {

using recording::ProcessExit;

constexpr size_t kMostSides = 4;

bool is_in_trouble(const Process& process) {
  return process.exit.died() || process.stopped_ns != 0 || process.is_stuck();
}

bool has_exited_well(const Process& process) {
  return process.is_whole && process.is_done() && process.exit.kind == ProcessExit::Kind::Exited;
}

void add_to_side(Mismatch& mismatch, int rank, const std::optional<Call>& call) {
  const auto is_same = [&](const Mismatch::Side& side) {
    return side.call && call ? collective_text(*side.call) == collective_text(*call)
                             : !side.call && !call;
  };
  auto side = std::ranges::find_if(mismatch.sides, is_same);
  if (side == mismatch.sides.end()) side = mismatch.sides.insert(side, {{}, call});
  side->ranks.push_back(rank);
}

uint64_t end_of(const Group& group, int rank) {
  const auto found = group.members.find(rank);
  return found != group.members.end() ? found->second.end : 0;
}

// Ranks that were traced from different moments may have numbered their collectives differently,
// because some backends count sends and receives among those that came before.
bool is_numbered_alike(const Group& group) {
  return std::ranges::all_of(group.members, [](const auto& item) {
    const Member& member = item.second;
    return member.has_them_all || (member.sends.empty() && member.receives.empty());
  });
}

std::optional<Mismatch> find_different_calls(const Group& group, const Ledger& ledger) {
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
    if (mismatch.ordinal < member.first || mismatch.ordinal >= member.end) continue;
    const bool differs = member.difference && member.difference->group.ordinal == mismatch.ordinal;
    add_to_side(mismatch, rank, differs ? member.difference : first->differs_from);
    mismatch.certain |= is_in_trouble(ledger.processes.at(rank));
  }
  // A job that went on is at fault for certain only if one line made both calls.
  const Site& one = *first->difference->where.site;
  const Site& other = *first->differs_from->where.site;
  mismatch.certain |= one.file == other.file && one.line == other.line && is_numbered_alike(group);
  return mismatch;
}

std::optional<Mismatch> find_early_exit(const Group& group, const Ledger& ledger) {
  std::optional<uint64_t> ordinal;
  for (const int rank : group.ranks) {
    const auto process = ledger.processes.find(rank);
    if (process != ledger.processes.end() && has_exited_well(process->second))
      ordinal = std::min(ordinal.value_or(UINT64_MAX), end_of(group, rank));
  }
  if (!ordinal) return std::nullopt;
  Mismatch mismatch{&group, *ordinal, {}, false};
  for (const int rank : group.ranks) {
    const auto process = ledger.processes.find(rank);
    if (process == ledger.processes.end()) continue;
    if (end_of(group, rank) > *ordinal) {
      add_to_side(mismatch, rank, group.first_call(*ordinal).value_or(group.members.at(rank).last));
      mismatch.certain |= is_in_trouble(process->second);
    } else if (has_exited_well(process->second)) {
      add_to_side(mismatch, rank, std::nullopt);
    }
  }
  // If the others are well, the rank that exited was merely not traced to its end.
  return mismatch.certain ? std::optional(mismatch) : std::nullopt;
}

}  // namespace

std::optional<Mismatch> find_mismatch(const Group& group, const Ledger& ledger) {
  auto mismatch = find_different_calls(group, ledger);
  if (!mismatch) mismatch = find_early_exit(group, ledger);
  if (!mismatch) return std::nullopt;
  for (Mismatch::Side& side : mismatch->sides) std::ranges::sort(side.ranks);
  std::ranges::stable_sort(mismatch->sides, {}, [](const Mismatch::Side& side) {
    return std::pair(!side.call, side.ranks.size());
  });
  return mismatch;
}

Finding mismatch_finding(const Mismatch& mismatch, const Ledger& ledger) {
  Finding finding{.rule = "collective",
                  .title = "Collective",
                  .message = fmt::format("The ranks disagree on collective {} of {}",
                                         mismatch.ordinal, group_text(*mismatch.group)),
                  .certain = mismatch.certain};
  if (!mismatch.certain)
    finding.add("cause", "no rank failed, so they may only have been traced for different spans");
  const auto sides = std::span(mismatch.sides).first(std::min(mismatch.sides.size(), kMostSides));
  for (const auto& [ranks, call] : sides) {
    const Call* shown = call ? &*call : ledger.processes.at(ranks.front()).last.call();
    const std::string text =
        fmt::format("{} {}", ranks_text(ranks),
                    call ? "called " + collective_text(*call) : "exited without calling it");
    finding.message += (&ranks == &sides.front().ranks ? ": " : ", but ") + text;
    finding.add_heading(call || shown == nullptr ? text : text + ", after " + op_title(*shown));
    if (shown == nullptr) continue;
    finding.calls.push_back({*shown, true, ledger.processes.at(shown->thread.rank).path});
    Call without_rank = shown->head();
    without_rank.thread.rank = process::kNoRank;
    add_location(finding, without_rank);
    for (const Value& argument : shown->arguments) {
      if (argument.kind == Value::Kind::Tensor) finding.add_parameter(argument.tensor.parameter);
    }
  }
  return finding;
}

}  // namespace simple_trace::analysis::ranks
