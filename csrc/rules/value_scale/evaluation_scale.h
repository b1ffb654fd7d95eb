#pragma once

#include <map>

#include "check/rule.h"

namespace simple_trace::rules {

// Compares the batches that a model is evaluated on with those that it was trained on.
class EvaluationScale final : public Rule {
 public:
  explicit EvaluationScale(const Context& context) : Rule(context) {
    subscribe(events().layer_ran, &EvaluationScale::layer_ran);
    subscribe(events().backward_began, &EvaluationScale::backward_began);
    subscribe(events().finished, &EvaluationScale::finish);
  }

 private:
  static constexpr double kFewestElements = 64;
  static constexpr double kOtherSpread = 2.5;  // as a factor
  static constexpr double kOtherMean = 0.75;   // in deviations
  static constexpr size_t kMostLayers = 1000;

  struct Range {
    double least = HUGE_VAL;
    double most = -HUGE_VAL;

    void add(double number) {
      std::tie(least, most) = std::pair(std::min(least, number), std::max(most, number));
    }
  };
  struct Batch {
    Call layer;
    stats::Moments moments;
    bool may_train;  // gradients were on
  };
  // A model's first layer.
  struct Entry {
    Range means{};  // of the training batches
    Range deviations{};
    int64_t batches = 0;
    // The latest batch that had gradients on, until a backward pass follows.
    std::optional<stats::Moments> latest{};
    std::optional<Batch> unfit{};

    [[nodiscard]] bool fits(const stats::Moments& batch) const {
      const double margin = kOtherMean * deviations.most;
      return batch.deviation > deviations.least / kOtherSpread &&
             batch.deviation < deviations.most * kOtherSpread &&
             batch.mean > means.least - margin && batch.mean < means.most + margin;
    }
  };

  void layer_ran(const model::Layer& layer) {
    if (!layer.is_first || layer.input.elements() < kFewestElements ||
        !model::is_floating_point(layer.input))
      return;
    const auto batch = training().values().moments_of(layer.input);
    if (!batch || batch->deviation == 0) return;
    empty_if_full(entries_, kMostLayers, "first layers", run().coverage);
    Entry& entry = entries_[layer.key];
    if (!training().is_graph_off()) entry.latest = batch;
    if (entry.batches < kTimesToReport || entry.unfit || entry.fits(*batch)) return;
    // An example input for an export or a timing is drawn, or left empty, and used as it is.
    const Op* writer = training().values().writer_of(layer.input.storage).op;
    if (writer == nullptr || !writer->has(Fact::Random, Fact::Allocates))
      entry.unfit = {layer.call.head(), *batch, !training().is_graph_off()};
  }

  void backward_began(const model::BackwardPass& /*pass*/) {
    for (auto& [layer, entry] : entries_) {
      const auto batch = std::exchange(entry.latest, {});
      if (!batch) continue;
      entry.means.add(batch->mean);
      entry.deviations.add(batch->deviation);
      if (entry.unfit && (entry.unfit->may_train || entry.fits(entry.unfit->moments)))
        entry.unfit.reset();
      if (++entry.batches >= kPatience) judge(entry);
    }
  }

  void finish() {
    for (auto& [layer, entry] : entries_) judge(entry);
  }

  void judge(Entry& entry) {
    const auto unfit = std::exchange(entry.unfit, {});
    if (!unfit) return;
    Finding finding = finding_at(
        false, "The model is evaluated on data with another scale than it was trained on",
        unfit->layer);
    finding.add("measured", "this batch has " + moments_text(unfit->moments));
    finding.add("", fmt::format("{} training batches had means from {:.3g} to {:.3g}, and "
                                "deviations from {:.3g} to {:.3g}",
                                entry.batches, entry.means.least, entry.means.most,
                                entry.deviations.least, entry.deviations.most));
    finding.add("fix", "Prepare the data in the same way for both, with the same normalisation.");
    report(std::move(finding));
  }

  std::map<model::WeightKey, Entry> entries_;
};

}  // namespace simple_trace::rules
