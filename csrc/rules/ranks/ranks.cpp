#include "rules/ranks/ranks.h"

#include <spdlog/fmt/fmt.h>

#include "rules/ranks/hangs.h"
#include "rules/ranks/ledger.h"
#include "rules/ranks/mismatches.h"

namespace simple_trace::analysis {
namespace ranks {
namespace {

constexpr size_t kMostGroups = 10'000;
constexpr size_t kMostMismatches = 10;

bool is_collective(const Op& op) {
  return op.is(Op::kCollective);
}

class RanksAnalysis final : public Analysis {
 public:
  recording::WantsValues begin_recording(const recording::Reader& reader,
                                         const recording::ProcessExit& exit) override {
    const int rank = reader.rank();
    if (!exit.is_helper) process_ = &(ledger_.processes[rank] = {rank, exit, reader.path()});
    return is_collective;
  }

  void call_into(const Call& call) override {
    if (process_ == nullptr) return;
    const int64_t before_ns = process_->last.latest_ns();
    process_->last.begin(call);
    if (waits_since_ns_ != 0 && process_->last.latest_ns() != before_ns) [[unlikely]] {
      process_->longest_wait_ns =
          std::max(process_->longest_wait_ns, call.time_ns - std::exchange(waits_since_ns_, 0));
    }
    if (!call.group.name.empty()) [[unlikely]]
      add_collective(call);
  }

  void step_out(const Call& call) override {
    if (process_ != nullptr) process_->last.end(call);
  }

  void finish() override {
    std::vector<Mismatch> mismatches;
    for (const auto& [key, group] : ledger_.groups) {
      if (auto mismatch = find_mismatch(group, ledger_)) mismatches.push_back(std::move(*mismatch));
      if (group.not_compared() > 0) {
        account().skip("collective", fmt::format("only the last {} collectives of {} are compared",
                                                 Group::kMostKept, group_text(group)));
      }
    }
    if (!ledger_.groups.empty() && ledger_.processes.size() == 1 &&
        !ledger_.processes.contains(process::kNoRank)) {
      account().skip("collective", "only one rank's recording was read: pass the job's folder");
    }
    if (mismatches.size() > kMostMismatches) note_findings_left_out("collective");
    for (const Mismatch& mismatch :
         std::span(mismatches).first(std::min(mismatches.size(), kMostMismatches))) {
      found(mismatch_finding(mismatch, ledger_));
    }
    if (auto hang = find_hang(ledger_, mismatches)) found(std::move(*hang));
  }

  [[nodiscard]] bool merges() const override { return true; }

 private:
  void absorb(Analysis& part) override {
    Ledger& theirs = static_cast<RanksAnalysis&>(part).ledger_;
    ledger_.processes.merge(theirs.processes);
    // Of several recordings with one rank, all but the first are of other runs.
    if (!theirs.processes.empty()) return;
    for (auto& [key, group] : theirs.groups) {
      if (const auto known = ledger_.groups.find(key); known != ledger_.groups.end()) {
        known->second.absorb(std::move(group));
      } else if (has_room_for_a_group()) {
        ledger_.groups.emplace(key, std::move(group));
      }
    }
  }

  bool has_room_for_a_group() {
    return has_room(ledger_.groups.size(), kMostGroups, "process groups", account());
  }

  void add_collective(const Call& call) {
    // The first waits for ranks that are still starting.
    if (++collectives_ > 1) waits_since_ns_ = call.time_ns;
    const std::pair key(call.group.name.text(), call.group.ranks.text());
    if (call.thread.rank != process_->rank ||
        (!ledger_.groups.contains(key) && !has_room_for_a_group())) {
      return;
    }
    ledger_.groups.try_emplace(key, call.group).first->second.add(call);
  }

  void recording_ended(const recording::Reader& reader) override {
    if (process_ == nullptr) return;
    Process& process = *std::exchange(process_, nullptr);
    const bool is_damaged = !reader.is_whole();
    process.is_whole = !is_damaged && !reader.details().intermittent;
    if (is_damaged) {
      process.exit = {};  // its last calls may be among those that are lost
      account().skip("hang", "a recording is damaged or cut short");
    }
    for (const ExceptionEvent& exception : reader.exceptions()) {
      if (exception.reach != ExceptionEvent::Reach::Process && !process.exit.exited_with_error())
        continue;
      process.stopped_ns = exception.raising.time_ns;
      process.was_interrupted = exception.is_interrupt();
    }
    if (reader.details().exceptions || process.rank == process::kNoRank) return;
    account().skip("collective",
                   "an older release made the recording, which names no process groups: try "
                   "simple-trace diff");
  }

  Ledger ledger_;
  Process* process_ = nullptr;  // null while live, and for a worker
  uint64_t collectives_ = 0;
  int64_t waits_since_ns_ = 0;
};

}  // namespace
}  // namespace ranks

constexpr Kind kRanks{.name = "ranks",
                      .title = "comparison of ranks",
                      .make = make<ranks::RanksAnalysis>,
                      .is_rule = true};

}  // namespace simple_trace::analysis
