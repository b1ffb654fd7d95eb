#include "rules/silent/ranks_differ.h"

#include <spdlog/fmt/fmt.h>

#include <cmath>

#include "event/rank_list.h"

namespace simple_trace::analysis::silent {
namespace {

// Different processors add up a norm differently, but never disagree on a min or a max.
constexpr double kNormTolerance = 1e-5;

bool are_equal(const stats::Summary& a, const stats::Summary& b) {
  return a.min == b.min && a.max == b.max && std::abs(a.norm - b.norm) <= kNormTolerance * a.norm;
}

// Nudging a weight and undoing that, as SAM does, leaves a difference of rounding alone.
bool are_far_apart(const stats::Summary& a, const stats::Summary& b) {
  const double tolerance = kNormTolerance * std::max(-a.min, a.max);
  return std::max({std::abs(a.min - b.min), std::abs(a.max - b.max), std::abs(a.mean - b.mean)}) >
             tolerance ||
         std::abs(a.norm - b.norm) > kNormTolerance * a.norm;
}

}  // namespace

void Replicas::add(const WeightLog& rank, Coverage& coverage) {
  // Of several recordings with one rank, all but the first are of other runs.
  if (!ranks_.insert(rank.rank).second) return;
  for (const WeightLog::Weight& weight : rank.weights) {
    if (const auto found = shared_.find(weight.key); found != shared_.end()) {
      if (weight.lived_to_end) compare(rank, weight, found->second);
    } else if (WeightLog::has_room_for_a_weight(shared_.size(), coverage)) {
      in_order_.push_back(
          &(shared_[weight.key] = {weight.name, weight.is_ddps, rank.rank, weight.by_step}));
    }
  }
}

void Replicas::compare(const WeightLog& rank, const WeightLog::Weight& weight, Shared& shared) {
  const auto start = weight.by_step.find(WeightLog::kBeforeAnyStep);
  std::optional<Parting> parting;
  bool was_compared = false;
  bool was_equal = false;
  bool began_equal = false;    // and not as a constant
  bool shows_replica = false;  // it stayed equal through an update, or had the same gradient
  bool is_far_apart = false;
  bool met_again = false;
  for (const auto& [step, here] : weight.by_step) {
    const auto found = shared.on_first_rank.find(step);
    if (found == shared.on_first_rank.end()) continue;
    const WeightLog::Reading& there = found->second;
    was_compared = true;
    if (are_equal(here.stats, there.stats)) {
      const bool is_constant = here.stats.min == here.stats.max;
      const bool has_moved =
          start == weight.by_step.end() || !are_equal(here.stats, start->second.stats);
      met_again |= parting.has_value();
      was_equal = true;
      began_equal |= !is_constant;
      shows_replica |= has_moved && !is_constant && here.gradient_norm == there.gradient_norm;
      continue;
    }
    is_far_apart |= are_far_apart(here.stats, there.stats);
    if ((was_equal || shared.is_ddps) && !parting && here.at && here.at->op != nullptr) {
      const bool has_same_gradient =
          here.gradient_norm > 0 && here.gradient_norm == there.gradient_norm;
      shows_replica |= has_same_gradient;
      parting = {step, rank.rank, here, there.stats, rank.recording, has_same_gradient};
    }
  }
  if (!was_compared) return;
  // Shards often start alike, whether as zeros or from one seed.
  const bool is_replica = shared.is_ddps || shows_replica || (began_equal && !rank.splits_model);
  shared.is_replica &= is_replica;
  if (!is_replica || !parting || !is_far_apart) return;
  parting->was_equal = was_equal;
  parting->is_certain = shared.is_ddps && was_equal && !parting->here.may_be_meant &&
                        !weight.is_averaged && !met_again && !parting->here.follows_gap;
  shared.parted.push_back(rank.rank);
  if (!shared.earliest || parting->step < shared.earliest->step) shared.earliest = parting;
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
    Finding finding = finding_at("ranks_differ", certain, message, *parting.here.at);
    finding.calls.front().recording = parting.recording;
    for (const auto& [rank, stats] : {std::pair(first.first_rank, parting.there),
                                      std::pair(parting.rank, parting.here.stats)}) {
      finding.add(rank == first.first_rank ? "measured" : "",
                  fmt::format("rank {}: norm={:.9g} min={:.9g} max={:.9g}", rank, stats.norm,
                              stats.min, stats.max));
    }
    add_parameters(finding, names);
    finding.add("fix",
                !parting.was_equal
                    ? "Load or change the weights on every rank, or before DDP wraps the model."
                : first.is_ddps && parting.here.bypasses_wrapper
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
