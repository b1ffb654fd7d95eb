// Sixteen bits are too few: for an update that is added to a tensor, or for a gradient.

#include <spdlog/fmt/fmt.h>

#include <cmath>
#include <set>

#include "analysis/silent/rule.h"
#include "format/report.h"

namespace simple_trace::analysis::silent {
namespace {

constexpr double kLeastShareOfUpdate = 0.25;
constexpr double kLeastShareOfGradient = 0.5;
constexpr std::string_view kKeepFloat32 =
    "Keep the tensor in float32, and use autocast for the computation.";

// A cast to float16 in the backward pass flushes most of a gradient to zero.
class LostGradients final : public Rule {
 public:
  using Rule::Rule;

  void forget(uint64_t storage) override { marks_.forget(storage); }

  void backward_begins(std::span<const flow::Loss> losses) override {
    is_scaled_ |= std::ranges::any_of(losses, &flow::Loss::is_scaled);
  }

  void computed(const Call& call) override {
    if (call.where.phase != Phase::Backward) return;
    const auto* marked = std::ranges::find_if(
        call.arguments, [&](const Value& one) { return marks_.find(one) != nullptr; });
    if (marked != call.arguments.end()) return marks_.set_results(call, *marks_.find(*marked));
    const TensorInfo* input = flow::tensor_in(call.arguments, 0);
    const TensorInfo* result = flow::tensor_in(call.results, 0);
    if (!call.op->has(Fact::Casts) || input == nullptr || result == nullptr ||
        result->dtype.text() != "float16")
      return;
    const values::Summary* before = training().figures_of(*input);
    const auto& after = result->figures.summary;
    if (before == nullptr || !after || !after->all_finite() || !(before->norm > 0)) return;
    // One line may cast several gradients, of which only some are tiny.
    int& losses = losses_[{call.where.site, result->shape.empty() ? 0 : result->shape.back()}];
    if (losses >= kTimesToBelieve) return;
    losses = after->norm < kLeastShareOfGradient * before->norm ? losses + 1 : 0;
    if (losses < kTimesToBelieve || has_reported_) return;
    marks_.set(*result, true);
    if (!cast_) cast_ = {call, *before};
  }

  void gradient_arrived(flow::Parameter& parameter, const Sighting& seen,
                        bool /*accumulated*/) override {
    const TensorInfo gradient{.storage = seen.gradient.storage};
    if (marks_.find(&gradient) != nullptr) starved_.push_back(parameter.name);
  }

  // It waits until now to learn which parameters lie behind the cast.
  void backward_ended() override {
    marks_.clear();
    const std::vector<Symbol> names = std::exchange(starved_, {});
    if (!cast_) return;
    const auto [call, before] = *std::exchange(cast_, {});
    const bool has_scaler = is_scaled_ || training().has_loss_scaler();
    Finding finding = finding_at(
        "update_lost", !has_scaler,
        fmt::format(
            "A gradient vanishes in float16: {} has lost over half of its norm {} times in a row",
            op_title(call), kTimesToBelieve),
        call);
    finding.add("figures", fmt::format("its norm fell from {:.3g} to {:.3g}; its largest magnitude "
                                       "was {:.3g}, and float16 ends at 6e-08",
                                       before.norm, call.results[0].tensor.figures.summary->norm,
                                       std::max(-before.min, before.max)));
    if (names.size() == 1) finding.add("affects", names.front().text());
    add_parameters(finding, names);
    finding.add("fix", has_scaler ? "Raise the loss scale or this term's weight, or use bfloat16."
                                  : "Scale the loss with torch.amp.GradScaler, or use bfloat16.");
    has_reported_ = !has_scaler;
    run().report(std::move(finding));
  }

 private:
  std::map<std::pair<const Site*, int64_t>, int> losses_;
  std::optional<std::pair<Call, values::Summary>>
      cast_;  // the first to report in this pass, and its input
  Marks<bool> marks_;
  std::vector<Symbol> starved_;
  bool is_scaled_ = false;
  bool has_reported_ = false;
};

// The updates of a 16-bit tensor are smaller than the gaps between its numbers.
class LostUpdates final : public Rule {
 public:
  using Rule::Rule;

  void sighted(const Sighting& seen, flow::Parameter* parameter) override {
    if (seen.kind != Sighting::Kind::Rounded || !std::isfinite(seen.exact)) return;
    if (parameter != nullptr) stills_[*parameter].is_measured = true;
    const std::pair place(seen.tensor.storage, seen.tensor.offset);
    if (seen.moved < kLeastShareOfUpdate * seen.exact && lost_.size() < kMostLost) {
      lost_.try_emplace(place, Lost{seen, ++order_}).first->second.seen = seen;
    } else {
      lost_.erase(place);  // as at the end of a warm-up
    }
    if (++windows_[place] == kPatience / Sighting::kUpdatesInWindow + 1 && lost_.contains(place))
      finish();
    if (windows_.size() > kMostLost) windows_.clear();
  }

  // A fused or compiled optimizer hides its updates, so only a tensor that stands still shows.
  void stepped(const Sighting& step, std::span<const flow::Held> all) override {
    for (const flow::Held& held : all) {
      if (!held.seen.has(Sighting::kIsHalf)) continue;
      flow::Parameter& parameter = *held.parameter;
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

  void finish() override {
    report_measured();
    report_still();
  }

 private:
  static constexpr size_t kMostLost = 10'000;

  struct Lost {
    Sighting seen;
    uint64_t order;
  };
  struct Still {
    uint64_t writes = 0;
    uint64_t changes = 0;
    int steps = 0;
    bool is_measured = false;
    Call step;
  };

  void report_measured() {
    std::map<std::pair<uint32_t, int32_t>, std::vector<const Lost*>> by_line;
    for (const auto& [place, lost] : lost_)
      by_line[{lost.seen.at.where.site->file.id(), lost.seen.at.where.site->line}].push_back(&lost);
    for (auto& [line, all] : by_line) {
      if (!reported_.insert(line).second) continue;
      std::ranges::sort(all, {}, [](const Lost* lost) {
        return std::pair(lost->seen.moved / lost->seen.exact, lost->order);
      });
      std::vector<Symbol> names;
      for (const Lost* lost : all) names.push_back(lost->seen.name);
      const Sighting& worst = all.front()->seen;
      Finding finding =
          finding_at("update_lost", false,
                     parameters_then(names, "loses most of its updates to rounding in 16 bits",
                                     "lose most of their updates to rounding in 16 bits"),
                     worst.at);
      finding.add("figures",
                  fmt::format("{} updates should have moved values of about {:.3g} by {:.3g}, and "
                              "moved them by {:.3g}",
                              Sighting::kUpdatesInWindow, worst.size, worst.exact, worst.moved));
      add_parameters(finding, names);
      finding.add("fix", kKeepFloat32);
      run().report(std::move(finding));
    }
  }

  void report_still() {
    std::vector<Symbol> names;
    const Still* first = nullptr;
    stills_.for_each([&](const flow::Parameter& parameter, const Still& still) {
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
    finding.add("figures",
                fmt::format("the last {} steps had a gradient and wrote the same values again",
                            first->steps));
    add_parameters(finding, names);
    finding.add("fix", kKeepFloat32);
    run().report(std::move(finding));
  }

  std::map<std::pair<uint64_t, int64_t>, Lost> lost_;  // in their latest window
  std::map<std::pair<uint64_t, int64_t>, int> windows_;
  uint64_t order_ = 0;
  flow::ByParameter<Still> stills_;
  bool is_due_ = false;
  std::set<std::pair<uint32_t, int32_t>> reported_;
};

}  // namespace

std::unique_ptr<Rule> make_lost_gradients(Run& run) {
  return std::make_unique<LostGradients>(run);
}

std::unique_ptr<Rule> make_lost_updates(Run& run) {
  return std::make_unique<LostUpdates>(run);
}

}  // namespace simple_trace::analysis::silent
