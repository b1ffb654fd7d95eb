#include "rules/nan/nan.h"

#include <algorithm>
#include <deque>
#include <set>

#include "base/mailbox.h"
#include "dump/offers.h"
#include "rules/nan/across_ranks.h"
#include "rules/nan/origin_dumps.h"
#include "rules/nan/report.h"
#include "rules/nan/search.h"

namespace simple_trace::analysis {
namespace {

// Runs a search for each process, because one process's storages mean nothing in another.
class NanAnalysis final : public Analysis {
 public:
  void set_up(const Setup& setup) override {
    Analysis::set_up(setup);
    is_worker_ = is_live() && process::is_helper();
    if (is_live()) mailbox::open();
    if (dump_store() != nullptr) dumps_.emplace(*dump_store());
  }

  recording::WantsValues begin_recording(const recording::Reader& /*reader*/,
                                         const recording::ProcessExit& exit) override {
    is_worker_ = exit.is_helper;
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
    if (dumps_) dumps_->began(call, current_->tracker());
    if (is_live()) publish_new_harms();
  }

  void step_out(const Call& call) override {
    current_->step_out(call);
    if (dumps_) dumps_->ended(call);
    if (is_live()) publish_new_harms();
  }

  void finish() override {
    if (current_ != nullptr) current_->finish();
    if (is_live()) return publish_new_harms();
    for (const auto& [harm, other_ranks] : harms_across_ranks(outcomes_)) {
      const ThreadId& thread = harm.path->origin->call.thread;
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
    if (dumps_) current_->on_origin = [this](const auto& origin) { dumps_->note_origin(origin); };
  }

  void recording_ended(const recording::Reader& reader) override {
    end_process();
    for (const Process& process : std::exchange(in_recording_, {}))
      sources_.try_emplace(process, reader.path(), reader.trimmed());
  }

  void publish_new_harms() {
    if (current_ == nullptr || (current_->harms.empty() && current_->worker_outputs.empty()))
        [[likely]]
      return;
    for (const WorkerOutput& worker_output : std::exchange(current_->worker_outputs, {})) {
      const Origin& origin = *worker_output.taint->origin;
      if (origin.handle.op != nullptr && origin.kind != Origin::Kind::Deliberate)
        dump::offer(origin.handle, "");
      post_worker_output(worker_output);
    }
    for (Harm& harm : std::exchange(current_->harms, {})) {
      const Origin* arrived = harm.path->origin.get();
      harm.path = traced_to_worker(harm.path, unused_worker_outputs(*arrived));
      if (const Origin& origin = *harm.path->origin; origin.is_in_worker) {
        if (blamed_.size() == kMostBlamed) blamed_.pop_front();
        blamed_.emplace_back(CallId::of(origin.call), arrived->serial);
      }
      if (harm.path->origin.get() != arrived) current_->drop_hints_for(*harm.path->origin);
      Finding finding = finding_for(harm, /*trimmed=*/false);
      if (dumps_ && finding.certain) finding.dump = dump_request_for(*harm.path);
      found(std::move(finding));
    }
  }

  // A loop that skips bad batches may get several with the same statistics.
  [[nodiscard]] std::vector<WorkerOutput> unused_worker_outputs(const Origin& arrived) const {
    std::vector<WorkerOutput> worker_outputs = posted_worker_outputs();
    for (const auto& [call, arrival] : blamed_) {
      const auto used =
          std::ranges::find(worker_outputs, call, [](const WorkerOutput& worker_output) {
            return CallId::of(worker_output.taint->origin->call);
          });
      if (used != worker_outputs.end() && arrival != arrived.serial) worker_outputs.erase(used);
    }
    return worker_outputs;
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
  std::optional<OriginDumps> dumps_;
  std::deque<Blame> blamed_;
};

}  // namespace

constexpr Kind kNanSearch{.name = "nan",
                          .title = "search for NaN",
                          .help = "Name the op that made a NaN or Inf that did harm",
                          .needs = {.details = {.stats = {.summary = true}, .where = true},
                                    .start_times = true,
                                    .input_stats = true,
                                    .explanations = true},
                          .make = make<NanAnalysis>,
                          .without_where = "a NaN that only reaches the loss is missed",
                          .all_help = "also list the origins that were judged harmless",
                          .is_rule = true};

}  // namespace simple_trace::analysis
