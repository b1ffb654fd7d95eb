#include <algorithm>
#include <set>

#include "check/rule.h"
#include "event/rank_list.h"
#include "model/waits.h"
#include "report/value_text.h"

namespace simple_trace::rules {
namespace {

constexpr std::string_view kHangPage = R"page(## hang

A job is stuck, usually because one rank waits for another.

The finding says which rank waits for which, and at which line each one is. For a rank that waits,
that is the first collective which the others have not matched. It is certain if stuck ranks wait
for each other in a circle, if one has timed out or was aborted by NCCL's watchdog, or if it waits
for a rank that has ended. It is a hint if the other rank is still running, or if all are stuck and
none waits. Record every rank into one folder, and check that while the job hangs or after it has
been killed. The details are in docs/findings.md.

### Faulty

```python
from datetime import timedelta
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
group = dist.new_group(timeout=timedelta(seconds=3))
peer = 1 - dist.get_rank()
mine, theirs = torch.ones(4), torch.zeros(4)
dist.recv(theirs, peer, group)  # both ranks wait here, so neither sends
dist.send(mine, peer, group)
dist.destroy_process_group()
```

### Corrected

```diff
-dist.recv(theirs, peer, group)  # both ranks wait here, so neither sends
-dist.send(mine, peer, group)
+sending = dist.isend(mine, peer, group)
+dist.recv(theirs, peer, group)
+sending.wait()
```

### When it may be wrong

A rank that is only slow, such as one that saves a checkpoint, looks stuck for as long as it runs no
op. A rank that waits in a receive from any source is shown at that line, but not as waiting. If
another library's thread aborts a rank that has run no op for a second, that looks like a timeout.
)page";

using model::Job, model::kShortestHangNs, model::Rank, model::Wait, model::Waits;
using recording::ProcessExit;

constexpr size_t kMostLocations = 8;

// Whether some ranks can never go on, because each waits for another of them.
bool has_cycle(const Waits& waits) {
  std::set<int> blocked;
  for (const auto& [rank, wait] : waits) blocked.insert(rank);
  for (size_t before = 0; before != blocked.size();) {
    before = blocked.size();
    for (const auto& [rank, wait] : waits) {
      if (std::ranges::none_of(wait.for_ranks, [&](int other) { return blocked.contains(other); }))
        blocked.erase(rank);
    }
  }
  return !blocked.empty();
}

bool has_ended(const Rank& process) {
  return process.exit.kind == ProcessExit::Kind::Exited || process.exit.died();
}

bool was_stopped(const Rank& process) {
  return process.exit.kind == ProcessExit::Kind::Killed || process.was_interrupted;
}

// It ended by a fault of its own.
bool has_failed(const Rank& process) {
  return process.exit.died() && !was_stopped(process) && !process.has_timed_out;
}

// Then the wait is no hang, but only how the other rank's death reached this one.
bool was_cut_short(const Rank& waiter, const Rank& awaited) {
  if (!has_ended(waiter) || waiter.has_timed_out || !awaited.exit.died()) return false;
  if (!was_stopped(awaited)) return true;
  return !was_stopped(waiter) && awaited.last_alive_ns() != 0 &&
         awaited.last_alive_ns() - waiter.last.latest_ns() < kShortestHangNs;
}

bool can_never_go_on(const Rank& waiter, const Rank& awaited) {
  if (!was_stopped(waiter)) return has_ended(waiter) || has_ended(awaited);
  // A healthy job may be stopped while one rank waits for another that is at work.
  return (has_ended(awaited) && !was_stopped(awaited)) ||
         waiter.last_alive_ns() - awaited.last.latest_ns() >= kShortestHangNs;
}

std::string state_of(const Rank& process, const Wait* wait) {
  const Call* last = process.last.call();
  if (wait != nullptr) {
    return fmt::format("waiting for {} in {}, in {}", ranks_text(wait->for_ranks),
                       model::collective_text(wait->call), group_text(*wait->group));
  }
  if (last == nullptr) return "no op was recorded";
  const std::string_view op = last->op->name.text();
  if (process.exit.kind == ProcessExit::Kind::Untraced)
    return fmt::format("not traced after {}", op);
  if (has_ended(process) && !was_stopped(process) && !process.has_timed_out)
    return fmt::format("{} after {}", process.is_done() ? "exited" : "failed", op);
  return fmt::format("{} {}", process.last.has_ended() ? "outside any op, after" : "inside", op);
}

std::string name_of(const std::vector<int>& ranks) {
  return ranks.front() == process::kNoRank ? "the process" : ranks_text(ranks);
}

// Ranks that are at the same line for the same reason are shown together, those that wait first.
void add_locations(Finding& finding, const Job& job, const Waits& waits) {
  struct Location {
    std::vector<int> ranks;
    const Call* call = nullptr;
    int64_t silence_ns = 0;
  };
  std::map<std::tuple<bool, std::string, uint32_t, int64_t>, Location> locations;
  for (const auto& [rank, process] : job.ranks) {
    const Wait* wait = waits.contains(rank) ? &waits.at(rank) : nullptr;
    const Call* call = wait != nullptr ? &wait->call : process.last.call();
    const Where where = call != nullptr ? call->where : Where{};
    Location& location =
        locations[{wait == nullptr, state_of(process, wait), where.site->id, where.step}];
    if (location.ranks.empty())
      location = {{}, call, process.is_stuck() ? process.silence_ns() : 0};
    location.ranks.push_back(rank);
  }
  std::vector<std::pair<std::string, Location>> shown;
  shown.reserve(locations.size());
  for (auto& [key, location] : locations) shown.emplace_back(std::get<1>(key), std::move(location));
  std::ranges::stable_sort(shown, {}, [&](const auto& item) {
    const int rank = item.second.ranks.front();
    return std::pair(!waits.contains(rank), rank);
  });
  for (const auto& [state, location] :
       std::span(shown).first(std::min(shown.size(), kMostLocations))) {
    const int rank = location.ranks.front();
    finding.add_heading(fmt::format("{}: {}", name_of(location.ranks), state));
    if (location.silence_ns > 0) finding.add("idle", duration_text(location.silence_ns));
    if (location.call == nullptr) continue;
    finding.calls.push_back({*location.call,
                             waits.contains(rank) || job.ranks.at(rank).last.has_ended(),
                             job.ranks.at(location.call->thread.rank).path});
    add_location_without_rank(finding, *location.call);
  }
  if (shown.size() > kMostLocations)
    finding.add_heading(
        fmt::format("The other ranks are at {} more lines.", shown.size() - kMostLocations));
}

std::string waits_text(const Waits& waits, const Job& job) {
  constexpr size_t kMostNamed = 3;
  std::map<std::pair<std::vector<int>, std::string>, std::vector<int>> waiting;
  for (const auto& [rank, wait] : waits)
    waiting[{wait.for_ranks, location_text(*wait.call.op, wait.call.where)}].push_back(rank);
  std::map<int, std::string> clauses;
  for (const auto& [what, ranks] : waiting) {
    const std::string_view verb = has_ended(job.ranks.at(ranks.front())) ? "waited"
                                  : ranks.size() == 1                    ? "waits"
                                                                         : "wait";
    clauses[ranks.front()] = fmt::format("{} {} for {} in {}", ranks_text(ranks), verb,
                                         ranks_text(what.first), what.second);
  }
  std::string text;
  for (size_t named = 0; const auto& [rank, clause] : clauses) {
    if (named++ == kMostNamed) return text + "; and so on";
    text += (text.empty() ? "" : "; ") + clause;
  }
  return text;
}

std::vector<int> ranks_that_timed_out(const Job& job) {
  std::vector<int> ranks;
  for (const auto& [rank, process] : job.ranks) {
    if (process.has_timed_out) ranks.push_back(rank);
  }
  return ranks;
}

void add_details(Finding& finding, const Job& job, const Waits& waits,
                 const std::vector<int>& timed_out) {
  if (!timed_out.empty()) {
    finding.add("ended", fmt::format("another thread aborted {}, as a watchdog does at a timeout",
                                     name_of(timed_out)));
  }
  const auto is_on_device = [](const auto& item) { return model::is_on_device(item.second.call); };
  if (!timed_out.empty() || std::ranges::any_of(waits, is_on_device)) {
    finding.add("more",
                "the Flight Recorder of NCCL or XCCL knows which collectives each device had "
                "started and finished: give its dumps to torchfrtrace");
  }
  add_locations(finding, job, waits);
}

// For ranks that have timed out, although no other rank is known to have held them up.
Finding hang_in_wait(const Job& job, const std::vector<int>& timed_out) {
  const model::LastCall& last = job.ranks.at(timed_out.front()).last;
  Finding finding{.title = "Hang",
                  .message = fmt::format("Hang: {} timed out {} {}", name_of(timed_out),
                                         last.has_ended() ? "after" : "in",
                                         location_text(*last.call()->op, last.call()->where)),
                  .is_consequence = std::ranges::any_of(
                      job.ranks, [](const auto& item) { return has_failed(item.second); })};
  finding.add("cause",
              "the ranks that were recorded have matched its collectives, so a device, the network "
              "or a rank that has died did not finish one");
  return finding;
}

std::optional<Finding> find_silence(const Job& job) {
  int64_t shortest_ns = INT64_MAX;
  for (const auto& [rank, process] : job.ranks) {
    if (process.is_done()) continue;
    const bool failed = has_ended(process) && !was_stopped(process);
    // A single program that is interrupted gets a finding for that, with its line.
    if (failed || !process.is_whole || !process.is_stuck() || process.last.call() == nullptr ||
        (process.was_interrupted && rank == process::kNoRank)) {
      return std::nullopt;
    }
    shortest_ns = std::min(shortest_ns, process.silence_ns());
  }
  if (shortest_ns == INT64_MAX) return std::nullopt;
  return Finding{
      .title = "Hang",
      .message = fmt::format("No op ran for {}, so the program may hang, or be busy outside torch",
                             duration_text(shortest_ns)),
      .certain = false};
}

// Says who waits for whom, and where each rank is, if the job has stopped making progress.
std::optional<Finding> find_hang(const Job& job) {
  Waits waits = find_waits(job);
  for (auto& [rank, wait] : waits) {
    std::erase_if(wait.for_ranks, [&, &waiter = job.ranks.at(rank)](int other) {
      return was_cut_short(waiter, job.ranks.at(other)) && !job.ranks.at(other).is_stuck();
    });
  }
  // In a healthy job too, some rank is always a little ahead.
  const auto is_brief = [&](const auto& item) {
    const Rank& process = job.ranks.at(item.first);
    const Call* last = process.last.call();
    const bool was_stopped_there =
        was_stopped(process) && last != nullptr && last->op->is(Op::kCollective);
    return item.second.for_ranks.empty() || (!process.is_stuck() && !was_stopped_there);
  };
  std::erase_if(waits, is_brief);
  const std::vector<int> timed_out = ranks_that_timed_out(job);
  if (waits.empty()) {
    std::optional<Finding> silence =
        timed_out.empty() ? find_silence(job) : hang_in_wait(job, timed_out);
    if (silence) add_details(*silence, job, waits, timed_out);
    return silence;
  }

  Finding finding{.title = "Hang", .message = {}, .certain = false};
  Waits long_waits = waits;
  std::erase_if(long_waits, [&](const auto& item) { return !job.ranks.at(item.first).is_stuck(); });
  const bool is_deadlock = has_cycle(long_waits);
  finding.certain = is_deadlock || !timed_out.empty();
  for (const auto& [rank, wait] : waits) {
    for (const int awaited : wait.for_ranks) {
      const Rank& other = job.ranks.at(awaited);
      finding.certain |= long_waits.contains(rank) && can_never_go_on(job.ranks.at(rank), other);
      finding.is_consequence |= has_failed(other) && !waits.contains(awaited);
    }
  }
  finding.message = fmt::format("{}: {}",
                                is_deadlock       ? "Deadlock"
                                : finding.certain ? "Hang"
                                                  : "Possible hang",
                                waits_text(waits, job));
  if (!finding.certain) finding.add("cause", "unproven: the rank that is awaited may only be slow");
  add_details(finding, job, waits, timed_out);
  return finding;
}

class Hang final : public Rule {
 public:
  using Rule::Rule;

  void check_job(const Job& job, Report& /*report*/) override {
    for (const model::Process& process : job.processes) {
      if (process.is_damaged && !process.exit.is_helper)
        run().coverage.skip(context().name, "a recording is damaged or cut short");
    }
    if (auto hang = find_hang(job)) report_always(*std::move(hang));
  }
};

}  // namespace

extern constexpr RuleInfo kHang{.name = "hang", .page = kHangPage, .make = make<Hang>};

}  // namespace simple_trace::rules
