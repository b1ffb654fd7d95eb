// The updates of a 16-bit tensor are smaller than the gaps between its numbers.

#include <spdlog/fmt/fmt.h>

#include <cmath>
#include <set>

#include "rules/silent/rule.h"

namespace simple_trace::analysis::silent {
namespace {

constexpr double kLeastShareOfUpdate = 0.25;
constexpr double kShrinkageAtConvergence = 20;
constexpr std::string_view kKeepFloat32 =
    "Keep the tensor in float32, and use autocast for the computation.";

class LostUpdates final : public Rule {
 public:
  using Rule::Rule;

  void sighted(const TrainingEvent& seen, model::Parameter* parameter) override {
    if (seen.kind != TrainingEvent::Kind::Rounded || !std::isfinite(seen.exact)) return;
    if (parameter != nullptr) stills_[*parameter].is_measured = true;
    empty_if_full(series_, kMostLost, "updated 16-bit tensors", run().coverage);
    Series& series = series_[seen.updater];
    const bool is_kept = !(seen.moved < kLeastShareOfUpdate * seen.exact);
    if (is_kept) series.largest_kept = std::max(series.largest_kept, seen.exact);
    // An iteration that has converged asks for ever smaller updates, and does not miss them.
    const bool is_lost = !is_kept && seen.exact * kShrinkageAtConvergence > series.largest_kept;
    if (is_lost && lost_.size() < kMostLost) {
      lost_.insert_or_assign(seen.updater, seen);
    } else {
      lost_.erase(seen.updater);  // as at the end of a warm-up
    }
    if (++series.windows == kPatience / TrainingEvent::kUpdatesInWindow + 1 && is_lost) finish();
  }

  // A fused or compiled optimizer hides its updates, so only a tensor that stands still shows.
  void stepped(const TrainingEvent& step, std::span<const model::Held> all) override {
    for (const model::Held& held : all) {
      if (!held.seen.has(TrainingEvent::kIsHalf)) continue;
      model::Parameter& parameter = *held.parameter;
      Still& still = stills_[parameter];
      const bool was_written = std::exchange(still.writes, parameter.writes) != parameter.writes;
      if (std::exchange(still.changes, parameter.changes) != parameter.changes) still.steps = 0;
      if (!was_written || !held.has_gradient() || !(parameter.gradient_norm > 0) ||
          held.seen.rate == 0)
        continue;
      still.step = step.at;
      is_due_ |= ++still.steps == kPatience && !still.is_measured;
    }
    if (std::exchange(is_due_, false)) finish();
  }

  void parameter_dies(model::Parameter& parameter) override {
    if (parameter.optimizer != 0 && stills_[parameter].steps >= kTimesToBelieve) report_still();
  }

  void finish() override {
    report_measured();
    report_still();
  }

 private:
  static constexpr size_t kMostLost = 10'000;

  struct Series {
    int windows = 0;
    double largest_kept = 0;
  };
  struct Still {
    uint64_t writes = 0;
    uint64_t changes = 0;
    int steps = 0;
    bool is_measured = false;
    Call step;
  };

  void report_measured() {
    std::map<std::pair<uint32_t, int32_t>, std::vector<const TrainingEvent*>> by_line;
    for (const auto& [series, lost] : lost_)
      by_line[{lost.at.where.site->file.id(), lost.at.where.site->line}].push_back(&lost);
    for (auto& [line, all] : by_line) {
      if (!reported_.insert(line).second) continue;
      std::ranges::stable_sort(all, {},
                               [](const TrainingEvent* lost) { return lost->moved / lost->exact; });
      std::vector<Symbol> names;
      for (const TrainingEvent* lost : all) names.push_back(lost->name);
      const TrainingEvent& worst = *all.front();
      Finding finding =
          finding_at("update_lost", false,
                     parameters_then(names, "loses most of its updates to rounding in 16 bits",
                                     "lose most of their updates to rounding in 16 bits"),
                     worst.at);
      finding.add(
          "measured",
          fmt::format("{} updates should have moved values of about {:.3g} by {:.3g}, and "
                      "moved them by {:.3g}",
                      TrainingEvent::kUpdatesInWindow, worst.size, worst.exact, worst.moved));
      add_parameters(finding, names);
      finding.add("fix", kKeepFloat32);
      run().report(std::move(finding));
    }
    lost_.clear();
  }

  void report_still() {
    std::vector<Symbol> names;
    const Still* first = nullptr;
    stills_.for_each([&](const model::Parameter& parameter, const Still& still) {
      if (still.steps < kTimesToBelieve || still.is_measured) return;
      names.push_back(parameter.name);
      if (first == nullptr) first = &still;
    });
    if (first == nullptr ||
        !reported_.emplace(first->step.where.site->file.id(), first->step.where.site->line).second)
      return;
    Finding finding =
        finding_at("update_lost", false,
                   parameters_then(names, "loses all its updates to rounding in 16 bits",
                                   "lose all their updates to rounding in 16 bits"),
                   first->step);
    finding.add("measured",
                fmt::format("the last {} steps had a gradient and wrote the same values again",
                            first->steps));
    add_parameters(finding, names);
    finding.add("fix", kKeepFloat32);
    run().report(std::move(finding));
  }

  std::map<uint64_t, TrainingEvent> lost_;  // by series, in their latest window
  std::map<uint64_t, Series> series_;
  model::ByParameter<Still> stills_;
  bool is_due_ = false;
  std::set<std::pair<uint32_t, int32_t>> reported_;
};

}  // namespace

std::unique_ptr<Rule> make_lost_updates(Run& run) {
  return std::make_unique<LostUpdates>(run);
}

}  // namespace simple_trace::analysis::silent
