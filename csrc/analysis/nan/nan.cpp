#include "analysis/nan/nan.h"

#include <algorithm>
#include <set>
#include <utility>

namespace simple_trace::analysis {

void ProcessSearches::add(const recording::ReadEvent& event) {
  const Call& call = *event.call;
  if (event.kind == recording::ReadEvent::Kind::CallInto) {
    // The processes of one file never overlap in time.
    if (std::exchange(pid_, call.thread.pid) != call.thread.pid || searches_.empty()) {
      finish();
      if (!searches_.empty() && searches_.back().saw_nothing()) searches_.pop_back();
      searches_.emplace_back();
    }
    searches_.back().call_into(call);
  } else if (event.kind == recording::ReadEvent::Kind::StepOut) {
    searches_.back().step_out(call);
  }
}

void ProcessSearches::finish() {
  if (!searches_.empty()) searches_.back().finish();
}

namespace {

bool was_received(const Taint& taint) {
  return taint->origin->kind == Origin::Kind::Received;
}

// What another rank gave to the same collective. Ranks that send and receive in pairs, or belong to
// other groups, count differently, so failing that it is the nearest one up to that step.
Taint sender_of(const Origin& received, std::span<const NanSearch* const> processes) {
  Taint nearest;
  std::tuple<bool, int64_t, bool, int64_t> best;
  for (const NanSearch* process : processes) {
    for (const auto& [exchange, taint] : process->sent()) {
      if (exchange.step > received.next_exchange.step) break;
      if (taint->origin->call.thread.pid == received.call.thread.pid &&
          taint->origin->call.thread.rank == received.call.thread.rank) {
        continue;
      }
      const std::tuple fit{exchange == received.next_exchange, exchange.step, !was_received(taint),
                           -static_cast<int64_t>(exchange.ordinal)};
      if (!nearest || fit > best) std::tie(nearest, best) = std::tie(taint, fit);
    }
  }
  return nearest;
}

Taint traced_back(Taint taint, std::span<const NanSearch* const> processes) {
  for (size_t hops = 0; hops < 4 * processes.size() && was_received(taint); ++hops) {
    const Taint sent = sender_of(*taint->origin, processes);
    if (!sent) break;
    Trail joined = *sent;
    joined.hops.push_back({taint->origin->call.op, taint->origin->call.where});
    taint = std::make_shared<Trail>(std::move(joined));
  }
  return taint;
}

}  // namespace

std::vector<Harm> findings_across_ranks(std::span<const NanSearch* const> processes) {
  if (processes.size() == 1) return processes[0]->findings();
  std::vector<Harm> findings;
  for (const NanSearch* process : processes) {
    for (const Harm& finding : process->findings()) {
      findings.push_back({traced_back(finding.trail, processes), finding.harm, finding.at});
    }
  }
  std::ranges::stable_sort(findings, {}, [](const Harm& finding) {
    const Origin& origin = *finding.trail->origin;
    return std::tuple(was_received(finding.trail), origin.next_exchange,
                      finding.at.thread.rank != origin.call.thread.rank);
  });
  std::set<std::tuple<int32_t, uint32_t, const Site*>> seen;
  std::erase_if(findings, [&](const Harm& finding) {
    const Call& call = finding.trail->origin->call;
    return !seen.emplace(call.thread.rank, call.op->name.id(), call.where.site).second;
  });
  return findings;
}

}  // namespace simple_trace::analysis
