#include "analysis/nan_ranks.h"

#include <algorithm>
#include <set>

namespace simple_trace::analysis {
namespace {

bool was_received(const Label& label) {
  return label->origin->kind == Origin::Kind::Received;
}

// What another rank gave to the same collective. Ranks that send and receive in pairs, or belong to
// other groups, count differently, so failing that it is the nearest one up to that step.
Label sender_of(const Origin& received, std::span<const NanSearch* const> processes) {
  Label nearest;
  std::tuple<bool, int64_t, bool, int64_t> best;
  for (const NanSearch* process : processes) {
    for (const auto& [exchange, label] : process->sent()) {
      if (exchange.step > received.next_exchange.step) break;
      if (label->origin->call.thread.pid == received.call.thread.pid &&
          label->origin->call.thread.rank == received.call.thread.rank) {
        continue;
      }
      const std::tuple fit{exchange == received.next_exchange, exchange.step, !was_received(label),
                           -static_cast<int64_t>(exchange.ordinal)};
      if (!nearest || fit > best) std::tie(nearest, best) = std::tie(label, fit);
    }
  }
  return nearest;
}

Label traced_back(Label label, std::span<const NanSearch* const> processes) {
  for (size_t hops = 0; hops < 4 * processes.size() && was_received(label); ++hops) {
    const Label sent = sender_of(*label->origin, processes);
    if (!sent) break;
    Trail joined = *sent;
    joined.hops.push_back({label->origin->call.op, label->origin->call.where});
    label = std::make_shared<Trail>(std::move(joined));
  }
  return label;
}

}  // namespace

std::vector<Finding> findings_across_ranks(std::span<const NanSearch* const> processes) {
  if (processes.size() == 1) return processes[0]->findings();
  std::vector<Finding> findings;
  for (const NanSearch* process : processes) {
    for (const Finding& finding : process->findings()) {
      findings.push_back({traced_back(finding.trail, processes), finding.harm, finding.at});
    }
  }
  std::ranges::stable_sort(findings, {}, [](const Finding& finding) {
    const Origin& origin = *finding.trail->origin;
    return std::tuple(was_received(finding.trail), origin.next_exchange,
                      finding.at.thread.rank != origin.call.thread.rank);
  });
  std::set<std::tuple<int32_t, uint32_t, const Site*>> seen;
  std::erase_if(findings, [&](const Finding& finding) {
    const Call& call = finding.trail->origin->call;
    return !seen.emplace(call.thread.rank, call.op->name.id(), call.where.site).second;
  });
  return findings;
}

}  // namespace simple_trace::analysis
