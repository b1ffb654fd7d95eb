#include "analysis/nan/nan.h"

#include <algorithm>
#include <deque>
#include <set>

#include "analysis/nan/across_ranks.h"
#include "analysis/nan/clues.h"
#include "analysis/nan/report.h"
#include "analysis/nan/search.h"
#include "base/mailbox.h"
#include "evidence/offers.h"

namespace simple_trace::analysis {
namespace {

// Runs a search for each process, because one process's storages mean nothing in another.
class NanAnalysis final : public Analysis {
 public:
  void set_up(const Setup& setup) override {
    Analysis::set_up(setup);
    is_worker_ = is_live() && process::is_helper();
    if (is_live()) mailbox::open();
    if (evidence() != nullptr) clues_.emplace(*evidence());
  }

  recording::WantsValues begin_recording(const recording::Reader& /*reader*/,
                                         const recording::Fate& fate) override {
    is_worker_ = fate.is_helper;
    // Views and composites make no values, and are most of the calls.
    return [](const Op& op) {
      return !op.is(Op::kView | Op::kDelegates) || op.is(Op::kExamines | Op::kBringsData) ||
             op.has(Fact::TestsFiniteness, Fact::ReplacesData);
    };
  }

  void start_afresh() override {
    if (current_ != nullptr) current_->report_again(/*even_for_old_values=*/true);
  }

  void note_raised() override {
    if (current_ != nullptr) current_->report_again(/*even_for_old_values=*/false);
  }

  void call_into(const Call& call) override {
    // Workers take over each other's files, but the processes of one file never overlap in time.
    const std::pair process(call.thread.pid, call.thread.rank);
    if (current_ == nullptr || process.first != last_process_.first) begin_process();
    if (std::exchange(last_process_, process) != process) in_recording_.insert(process);
    current_->call_into(call);
    if (clues_) clues_->began(call, current_->tracker());
    if (is_live()) publish_new_harms();
  }

  void step_out(const Call& call) override {
    current_->step_out(call);
    if (clues_) clues_->ended(call);
    if (is_live()) publish_new_harms();
  }

  void finish() override {
    if (current_ != nullptr) current_->finish();
    if (is_live()) return publish_new_harms();
    for (const auto& [harm, other_ranks] : harms_across_ranks(outcomes_)) {
      const ThreadId& thread = harm.trail->origin->call.thread;
      const Source& source = sources_[{thread.pid, thread.rank}];
      Finding finding = finding_for(harm, source.trimmed);
      finding.calls.front().recording = source.path;
      add_other_ranks(finding, other_ranks);
      found(std::move(finding));
    }
  }

  [[nodiscard]] bool merges() const override { return true; }

  [[nodiscard]] std::string text(const Report& report, bool all) const override {
    return report_text(report, "No NaN or Inf did harm.") + harmless_text(harmless(), all);
  }

  [[nodiscard]] Json json(const Report& report, bool all) const override {
    return nan_report_json(report, harmless(), all);
  }

 private:
  using Process = std::pair<int32_t, int32_t>;  // its pid and rank
  struct Source {
    std::filesystem::path path;
    bool trimmed = false;
  };
  using Blame = std::pair<CallId, uint64_t>;  // a worker's call, and the serial of its arrival here
  static constexpr Process kNoProcess{-1, process::kNoRank};
  static constexpr size_t kMostBlamed = 256;

  void absorb(Analysis& part) override {
    auto& other = static_cast<NanAnalysis&>(part);
    std::ranges::move(other.outcomes_, std::back_inserter(outcomes_));
    sources_.merge(other.sources_);
  }

  void end_process() {
    const std::unique_ptr<NanSearch> search = std::move(current_);
    if (search == nullptr) return;
    search->finish();
    if (!search->saw_nothing()) outcomes_.push_back(search->take_outcome());
  }

  void begin_process() {
    end_process();
    current_ = std::make_unique<NanSearch>(ignored(), account(), is_worker_, awaits_harm());
    if (clues_) current_->on_origin = [this](const auto& origin) { clues_->note_origin(origin); };
  }

  void recording_ended(const recording::Reader& reader) override {
    end_process();
    for (const Process& process : std::exchange(in_recording_, {}))
      sources_.try_emplace(process, reader.path(), reader.trimmed());
  }

  void publish_new_harms() {
    if (current_ == nullptr || (current_->harms.empty() && current_->handovers.empty())) [[likely]]
      return;
    for (const Handover& handover : std::exchange(current_->handovers, {})) {
      const Origin& origin = *handover.taint->origin;
      if (origin.clue.op != nullptr && origin.kind != Origin::Kind::Deliberate)
        evidence::offer(origin.clue, "");
      post_handover(handover);
    }
    for (Harm& harm : std::exchange(current_->harms, {})) {
      const Origin* arrived = harm.trail->origin.get();
      harm.trail = traced_to_worker(harm.trail, unused_handovers(*arrived));
      if (const Origin& origin = *harm.trail->origin; origin.is_in_worker) {
        if (blamed_.size() == kMostBlamed) blamed_.pop_front();
        blamed_.emplace_back(CallId::of(origin.call), arrived->serial);
      }
      if (harm.trail->origin.get() != arrived) current_->drop_hints_for(*harm.trail->origin);
      Finding finding = finding_for(harm, /*trimmed=*/false);
      if (clues_ && finding.certain) finding.dump = dump_request_for(*harm.trail);
      found(std::move(finding));
    }
  }

  // A loop that skips bad batches may get several with the same figures.
  [[nodiscard]] std::vector<Handover> unused_handovers(const Origin& arrived) const {
    std::vector<Handover> handovers = posted_handovers();
    for (const auto& [call, arrival] : blamed_) {
      const auto used = std::ranges::find(handovers, call, [](const Handover& handover) {
        return CallId::of(handover.taint->origin->call);
      });
      if (used != handovers.end() && arrival != arrived.serial) handovers.erase(used);
    }
    return handovers;
  }

  [[nodiscard]] std::vector<const NanSearch::OriginSite*> harmless() const {
    std::vector<const NanSearch::OriginSite*> all;
    for (const NanSearch::Outcome& outcome : outcomes_) {
      for (const NanSearch::OriginSite& site : outcome.harmless) all.push_back(&site);
    }
    return all;
  }

  std::vector<NanSearch::Outcome> outcomes_;  // of the processes that met any NaN or Inf
  std::unique_ptr<NanSearch> current_;
  Process last_process_ = kNoProcess;
  std::set<Process> in_recording_;
  std::map<Process, Source> sources_;
  bool is_worker_ = false;
  std::optional<ClueKeeper> clues_;
  std::deque<Blame> blamed_;
};

}  // namespace

constexpr Kind kNanSearch{.name = "nan",
                          .title = "search for NaN",
                          .help = "Name the op that made a NaN or Inf that did harm",
                          .needs = {.details = {.figures = {.summary = true}, .where = true},
                                    .start_times = true,
                                    .input_figures = true,
                                    .explanations = true},
                          .make = make<NanAnalysis>,
                          .without_where = "a NaN that only reaches the loss is missed",
                          .all_help = "also list the origins that were judged harmless",
                          .is_rule = true};

}  // namespace simple_trace::analysis
