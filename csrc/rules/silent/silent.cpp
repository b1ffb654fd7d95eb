#include "rules/silent/silent.h"

#include <spdlog/fmt/fmt.h>

#include <set>

#include "rules/silent/ranks_differ.h"
#include "rules/silent/rule.h"

namespace simple_trace::analysis {
namespace silent {
namespace {

struct RuleRow {
  std::string_view name;
  Details needs;
  std::unique_ptr<Rule> (*make)(Run&);
};

constexpr Details kShapes{.shapes = true};
constexpr Details kValues{.stats = {.summary = true}, .where = true};
constexpr Details kTraining{.stats = {.summary = true}, .where = true, .training = true};
constexpr RuleRow kRules[] = {
    {"broadcast", kShapes, make_broadcast},
    {"double_activation", kShapes, make_double_activation},
    {"spike", kValues, make_spike},
    {"no_gradient", kTraining, make_no_gradient},
    {"not_updated", kTraining, make_not_updated},
    {"not_updated", kTraining, make_remade_layers},
    {"update_lost", kTraining, make_lost_gradients},
    {"update_lost", kTraining, make_lost_updates},
    {"stale_gradient", kTraining, make_stale_gradient},
    {"leak", {.where = true, .memory = true}, make_leak},
};
constexpr size_t kMostOfOneRule = 20;

class SilentFaults final : public Analysis {
 public:
  recording::WantsValues begin_recording(const recording::Reader& reader,
                                         const recording::ProcessExit& exit) override {
    recorded_ = reader.details();
    reader_ = &reader;
    const auto lacks = [&](std::string_view rule, const Details& needs) {
      const std::string_view option = missing_option(needs, *recorded_);
      if (!option.empty()) account().skip(rule, recorded_without(option));
      return !option.empty();
    };
    const bool is_rank = reader.rank() != process::kNoRank && !exit.is_helper;
    for (const RuleRow& row : kRules) lacks(row.name, row.needs);
    if (is_rank && !lacks("ranks_differ", kTraining)) weights_ = {reader.rank(), reader.path()};
    return nullptr;
  }

  void call_into(const Call& call) override {
    if (!run_ || call.thread.pid != pid_) [[unlikely]]
      begin_process(call.thread.pid);
    if (call.op->is(Op::kReplay)) ++run_->gaps;
    run_->training.begin(call);
  }

  void step_out(const Call& call) override {
    if (!run_) return;
    run_->training.end(call);
    if (!run_->memory.add(call)) [[likely]]
      return;
    for (const auto& rule : rules_) rule->iteration_ended();
  }

  void note_training_event(const TrainingEvent& training_event) override {
    if (!run_) return;
    const bool is_damaged = training_event.kind == TrainingEvent::Kind::Stepped &&
                            reader_ != nullptr && !reader_->is_whole();
    if (is_damaged || training_event.has(TrainingEvent::kOpsWereHidden)) ++run_->gaps;
    run_->training.add(training_event);
  }

  void finish() override {
    finish_rules();
    if (is_live()) return;
    if (longest_training_ > 0 && longest_training_ < kTimesToBelieve && reported_.empty() &&
        merged_.empty()) {
      account().skip(
          fmt::format("training was traced for only {} step{} in a row, and some faults take {} or "
                      "more to show",
                      longest_training_, longest_training_ == 1 ? "" : "s", kTimesToBelieve));
    }
    for (auto& [finding, ranks] : merged_) {
      ranks.erase(finding.calls.front().call.thread.rank);
      ranks.erase(process::kNoRank);
      add_other_ranks(finding, {ranks.begin(), ranks.end()});
      keep(std::move(finding));
    }
    for (Finding& finding : replicas_.findings()) found(std::move(finding));
    if (replicas_.ranks() == 1 && replicas_.has_replicas())
      account().skip("ranks_differ", "only one rank's recording was read: pass the job's folder");
  }

  void start_afresh() override {
    end_process();
    reported_.clear();
  }

  [[nodiscard]] bool merges() const override { return true; }

 private:
  using Place = std::tuple<uint32_t, int32_t, int32_t, uint32_t, bool>;
  // A rule's hints are counted apart, so that they leave room for its certain findings.
  using FindingKind = std::pair<std::string, bool>;
  struct Merged {
    Finding finding;
    std::set<int> ranks;
  };

  // The ranks and workers of a job all have the faults of its code.
  void absorb(Analysis& part) override {
    auto& other = static_cast<SilentFaults&>(part);
    longest_training_ = std::max(longest_training_, other.longest_training_);
    if (other.weights_) replicas_.add(*other.weights_, account());
    for (Finding& finding : other.take_findings()) {
      const int rank = finding.calls.front().call.thread.rank;
      auto& places = merged_at_[kind_of(finding)];
      if (const auto known = places.find(place_of(finding)); known != places.end()) {
        merged_[known->second].ranks.insert(rank);
      } else if (places.size() < kMostOfOneRule) {
        places.emplace(place_of(finding), merged_.size());
        merged_.push_back({std::move(finding), {}});
      } else {
        note_findings_left_out(finding.rule);
      }
    }
  }

  void begin_process(int32_t pid) {
    const bool is_first = pid_ == 0;
    end_process();
    pid_ = pid;
    run_ = std::make_unique<Run>(account());
    run_->memory = model::MemoryUsage(reader_ != nullptr && reader_->trimmed());
    run_->report = [this](Finding finding) { report(std::move(finding)); };
    run_->dump_store = dump_store();
    for (const RuleRow& row : kRules) {
      if (!recorded_ || missing_option(row.needs, *recorded_).empty())
        rules_.push_back(row.make(*run_));
    }
    if (weights_ && is_first) rules_.push_back(weights_->follow(*run_));
    for (const auto& rule : rules_) run_->training.add_observer(*rule);
  }

  void finish_rules() {
    if (!run_) return;
    run_->training.finish();
    longest_training_ = std::max(longest_training_, run_->training.longest_training());
    for (const auto& rule : rules_) rule->finish();
  }

  void end_process() {
    finish_rules();
    rules_.clear();
    run_ = nullptr;
  }

  void recording_ended(const recording::Reader& /*reader*/) override {
    end_process();
    reader_ = nullptr;
  }

  static FindingKind kind_of(const Finding& finding) { return {finding.rule, finding.certain}; }

  static Place place_of(const Finding& finding) {
    const Site& site = *finding.calls.front().call.where.site;
    const Symbol first = finding.parameters.empty() ? Symbol() : finding.parameters.front();
    return {site.file.id(), site.line, site.caller_line, first.id(), finding.certain};
  }

  void report(Finding finding) {
    if (ignored().covers(finding.calls.front().call.where)) return;
    auto& places = reported_[kind_of(finding)];
    if (places.contains(place_of(finding))) return;
    if (places.size() == kMostOfOneRule) return note_findings_left_out(finding.rule);
    places.insert(place_of(finding));
    found(std::move(finding));
  }

  std::optional<Details> recorded_;  // none in live tracing, which has everything
  const recording::Reader* reader_ = nullptr;
  std::optional<WeightLog> weights_;  // if they are to be compared with other ranks'
  int32_t pid_ = 0;
  int64_t longest_training_ = 0;
  std::unique_ptr<Run> run_;
  Replicas replicas_;
  std::vector<std::unique_ptr<Rule>> rules_;
  std::map<FindingKind, std::set<Place>> reported_;
  std::vector<Merged> merged_;
  std::map<FindingKind, std::map<Place, size_t>> merged_at_;  // the indexes into merged_
};

}  // namespace
}  // namespace silent

constexpr Kind kSilentFaults{.name = "silent",
                             .title = "search for faults in training",
                             .needs = {.details = {.stats = {.summary = true},
                                                   .where = true,
                                                   .training = true,
                                                   .memory = true},
                                       .input_stats = true,
                                       .explanations = true},
                             .make = make<silent::SilentFaults>,
                             .is_rule = true,
                             .takes_any_recording = true};

}  // namespace simple_trace::analysis
