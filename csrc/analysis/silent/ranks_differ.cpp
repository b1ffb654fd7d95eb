#include "analysis/silent/ranks_differ.h"

#include <spdlog/fmt/fmt.h>

#include <bit>
#include <cmath>

#include "event/rank_list.h"

namespace simple_trace::analysis::silent {
namespace {

constexpr int64_t kBeforeAnyStep = -1;
constexpr int64_t kLatestStepsKept = 32;
constexpr size_t kMostShared = 20'000;
// Different processors add up a norm differently, but never disagree on a min or a max.
constexpr double kNormTolerance = 1e-5;

bool are_equal(const values::Summary& a, const values::Summary& b) {
  return a.min == b.min && a.max == b.max && std::abs(a.norm - b.norm) <= kNormTolerance * a.norm;
}

// Nudging a weight and undoing that, as SAM does, leaves a difference of rounding alone.
bool are_far_apart(const values::Summary& a, const values::Summary& b) {
  const double tolerance = kNormTolerance * std::max(-a.min, a.max);
  return std::max({std::abs(a.min - b.min), std::abs(a.max - b.max), std::abs(a.mean - b.mean)}) >
             tolerance ||
         std::abs(a.norm - b.norm) > kNormTolerance * a.norm;
}

// Every early step, and then ever fewer.
bool is_kept_for_good(int64_t step) {
  const auto number = static_cast<uint64_t>(step);
  return step <= 0 || std::bit_width(number) - std::countr_zero(number) <= 4;
}

}  // namespace

class Replicas::RankReader final : public Rule {
 public:
  RankReader(Run& run, Replicas& all, int rank, std::filesystem::path recording)
      : Rule(run), all_(all), rank_(rank), recording_(std::move(recording)) {}

  void computed(const Call& call) override {
    if (!call.op->is(Op::kCollective)) return;
    const bool is_backward = flow::is_backward(call);
    reduced_in_backward_ |= is_backward;
    for (const Value& argument : call.arguments) {
      if (!flow::has_storage(argument) || is_backward) continue;
      if (flow::Parameter* parameter = training().parameter_of(argument.tensor)) {
        states_[*parameter].is_averaged = true;
      } else if (!call.where.site->module.empty() && argument.tensor.role.empty()) {
        splits_model_ = true;
      }
    }
  }

  void gradient_arrived(flow::Parameter& parameter, const Sighting& /*seen*/,
                        bool /*accumulated*/) override {
    if (parameter.gradients == 1 && parameter.steps_held == 0)
      states_[parameter].at_start = parameter.figures;
  }

  void stepped(const Sighting& step, std::span<const flow::Held> all) override {
    // Beside an optimizer, an update by hand is a nudge that will be undone.
    if (step.updater == flow::kByHand && training().has_optimizer()) return;
    for (const flow::Held& held : all) {
      flow::Parameter& parameter = *held.parameter;
      State& state = states_[parameter];
      if (state.shared == nullptr && !meet(held, state)) continue;
      const bool went_through_wrapper =
          parameter.use.where.label.text().ends_with("DataParallel.forward");
      const bool bypasses_wrapper =
          !went_through_wrapper && !reduced_in_backward_ && parameter.use.op != nullptr;
      // A program that has trained through the wrapper may have finished with it.
      has_used_wrapper_ |= went_through_wrapper;
      state.may_be_meant |= !state.parting && (held.seen.has(Sighting::kCustomReduction) ||
                                               (has_used_wrapper_ && !reduced_in_backward_));
      const bool follows_gap = std::exchange(state.gaps, run().gaps) != run().gaps;
      if (!state.parting) state.parted_in_gap = follows_gap;
      if (!parameter.figures || !parameter.figures->all_finite()) continue;
      compare(state, step.updater == flow::kByHand ? updates_ : step.at.where.step,
              {*parameter.figures, parameter.gradient_norm},
              bypasses_wrapper ? parameter.use : step.at, bypasses_wrapper);
    }
    has_stepped_ = true;
  }

  void backward_begins(std::span<const flow::Loss> /*losses*/) override {
    if (!std::exchange(has_stepped_, false)) return;
    reduced_in_backward_ = false;
    ++updates_;
  }

  void finish() override {
    states_.for_each([&](const flow::Parameter& /*parameter*/, State& state) {
      Shared* shared = state.shared;
      if (shared == nullptr || shared->first_rank == rank_ || !state.was_compared) return;
      // Shards often start alike, whether as zeros or from one seed.
      const bool is_replica =
          shared->is_ddps || state.shows_replica || (state.began_equal && !splits_model_);
      shared->is_replica &= is_replica;
      if (!is_replica || !state.parting || !state.is_far_apart) return;
      Parting& parting = *state.parting;
      parting.was_equal = state.was_equal;
      parting.is_certain = shared->is_ddps && state.was_equal && !state.may_be_meant &&
                           !state.is_averaged && !state.met_again && !state.parted_in_gap;
      shared->parted.push_back(rank_);
      if (!shared->earliest || parting.step < shared->earliest->step) shared->earliest = parting;
      state.parting.reset();
    });
  }

 private:
  struct State {
    Shared* shared = nullptr;
    std::optional<values::Summary> at_start;
    std::optional<Parting> parting;
    int64_t last_step = kBeforeAnyStep - 1;
    uint64_t gaps = 0;  // as they were at that step
    bool parted_in_gap = false;
    bool was_compared = false;
    bool was_equal = false;
    bool began_equal = false;    // and not as a constant
    bool shows_replica = false;  // it stayed equal through an update, or had the same gradient
    bool is_far_apart = false;
    bool met_again = false;
    bool is_averaged = false;
    bool may_be_meant = false;
  };

  bool meet(const flow::Held& held, State& state) {
    const flow::Parameter& parameter = *held.parameter;
    if (all_.shared_.size() >= kMostShared) return false;
    const int namesakes = namesakes_[{parameter.name.id(), parameter.footprint.elements}]++;
    const auto [entry, is_new] = all_.shared_.try_emplace(
        {held.seen.replicas.id(), parameter.name.id(), parameter.footprint.elements, namesakes},
        Shared{parameter.name, !held.seen.replicas.empty(), rank_});
    state.shared = &entry->second;
    if (is_new) all_.in_order_.push_back(state.shared);
    if (state.at_start) compare(state, kBeforeAnyStep, {*state.at_start, {}}, {}, false);
    return true;
  }

  void compare(State& state, int64_t step, const Reading& here, const Call& at,
               bool bypasses_wrapper) {
    auto& readings = state.shared->on_first_rank;
    if (state.shared->first_rank == rank_) {
      // Only the first of several steps with one number is compared.
      readings.try_emplace(step, here);
      const auto last_old = std::reverse_iterator(readings.upper_bound(step - kLatestStepsKept));
      if (last_old != readings.rend() && !is_kept_for_good(last_old->first))
        readings.erase(last_old->first);
      return;
    }
    const auto found = readings.find(step);
    if (found == readings.end() || std::exchange(state.last_step, step) == step) return;
    const Reading& there = found->second;
    const bool is_constant = here.figures.min == here.figures.max;
    state.was_compared = true;
    if (are_equal(here.figures, there.figures)) {
      const bool has_moved = !state.at_start || !are_equal(here.figures, *state.at_start);
      state.met_again |= state.parting.has_value();
      state.was_equal = true;
      state.began_equal |= !is_constant;
      state.shows_replica |= step != kBeforeAnyStep && has_moved && !is_constant &&
                             here.gradient_norm == there.gradient_norm;
      return;
    }
    state.is_far_apart |= are_far_apart(here.figures, there.figures);
    if ((state.was_equal || state.shared->is_ddps) && !state.parting && at.op != nullptr) {
      const bool has_same_gradient =
          here.gradient_norm > 0 && here.gradient_norm == there.gradient_norm;
      state.shows_replica |= has_same_gradient;
      state.parting = {step,
                       rank_,
                       here.figures,
                       there.figures,
                       {at.head(), true, recording_},
                       false,
                       bypasses_wrapper,
                       has_same_gradient};
    }
  }

  Replicas& all_;
  int rank_;
  std::filesystem::path recording_;
  flow::ByParameter<State> states_;
  std::map<std::pair<uint32_t, int64_t>, int> namesakes_;
  bool reduced_in_backward_ = false;  // since the last step
  bool has_used_wrapper_ = false;
  bool has_stepped_ = false;
  int64_t updates_ = 0;        // stands for the step in a program with no optimizer
  bool splits_model_ = false;  // the ranks exchange activations
};

std::unique_ptr<Rule> Replicas::follow(int rank, const std::filesystem::path& recording, Run& run) {
  // Of several recordings with one rank, all but the first are of other runs.
  if (!ranks_.insert(rank).second) return std::make_unique<Rule>(run);
  return std::make_unique<RankReader>(run, *this, rank, recording);
}

bool Replicas::has_replicas() const {
  return std::ranges::any_of(in_order_, &Shared::is_ddps);
}

std::vector<Finding> Replicas::findings() const {
  std::vector<Finding> findings;
  for (const bool certain : {true, false}) {
    std::vector<const Shared*> parted;
    std::ranges::copy_if(in_order_, std::back_inserter(parted), [&](const Shared* shared) {
      return shared->earliest && shared->earliest->is_certain == certain &&
             (shared->is_replica || shared->is_ddps);
    });
    if (parted.empty()) continue;
    std::ranges::stable_sort(parted, {},
                             [](const Shared* shared) { return shared->earliest->step; });
    std::vector<Symbol> names;
    names.reserve(parted.size());
    for (const Shared* shared : parted) names.push_back(shared->name);
    const Shared& first = *parted.front();
    const Parting& parting = *first.earliest;
    std::vector<int> ranks = first.parted;
    std::ranges::sort(ranks);
    const std::string message =
        parting.was_equal
            ? fmt::format("{} equal on rank {} and {}, and then {} after step {}",
                          parameters_then(names, "was", "were"), first.first_rank,
                          ranks_text(ranks), names.size() == 1 ? "differs" : "differ", parting.step)
            : fmt::format(
                  "{} between rank {} and {} from the first step, although DDP should keep them "
                  "equal",
                  parameters_then(names, "differs", "differ"), first.first_rank, ranks_text(ranks));
    Finding finding = finding_at("ranks_differ", certain, message, parting.at.call);
    finding.calls.front() = parting.at;
    for (const auto& [rank, figures] :
         {std::pair(first.first_rank, parting.there), std::pair(parting.rank, parting.here)}) {
      finding.add(rank == first.first_rank ? "figures" : "",
                  fmt::format("rank {}: norm={:.9g} min={:.9g} max={:.9g}", rank, figures.norm,
                              figures.min, figures.max));
    }
    add_parameters(finding, names);
    finding.add("fix",
                !parting.was_equal
                    ? "Load or change the weights on every rank, or before DDP wraps the model."
                : first.is_ddps && parting.bypasses_wrapper
                    ? "Call the DDP wrapper, and not the module inside it, so that the "
                      "gradients are averaged."
                : parting.had_same_gradient
                    ? "The gradients were equal, so give every rank the same learning rate "
                      "and optimizer state."
                    : "Unless that is meant, average the gradients before each step, and "
                      "clip or change them alike on every rank.");
    findings.push_back(std::move(finding));
  }
  return findings;
}

}  // namespace simple_trace::analysis::silent
