#pragma once

#include <map>

#include "check/rule.h"
#include "event/rank_list.h"

namespace simple_trace::rules {

// A base for rules that look at the first batch which each step gives to a model.
class BatchRule : public Rule {
 protected:
  struct Batch {
    uint64_t fingerprint = 0;
    model::StorageId storage = 0;
    Call layer{};
  };

  explicit BatchRule(const Context& context) : Rule(context) {
    subscribe(events().layer_ran, &BatchRule::layer_ran);
    subscribe(events().stepped, &BatchRule::stepped);
  }

  virtual void trained_on(const Batch& batch, const TrainingEvent& step,
                          std::span<const model::SteppedParameter> all) = 0;

 private:
  void layer_ran(const model::Layer& layer) {
    if (!layer.is_first || batch_.storage != 0 || training().is_graph_off()) return;
    batch_.fingerprint = training().values().fingerprint_of(layer.input);
    batch_.storage = run().storages.id_of(layer.input);
    batch_.layer.take_head_of(layer.call);
  }

  void stepped(const TrainingEvent& step, std::span<const model::SteppedParameter> all) {
    if (batch_.fingerprint != 0) trained_on(batch_, step, all);
    batch_.fingerprint = batch_.storage = 0;
  }

  Batch batch_;
};

// One process gets a batch again, where it should get a new one.
class RepeatedBatches final : public BatchRule {
 public:
  explicit RepeatedBatches(const Context& context) : BatchRule(context) {
    subscribe(events().ran_forward.of(Fact::Shuffles), &RepeatedBatches::shuffled);
    subscribe(events().layer_ran, &RepeatedBatches::note_evaluation);
  }

 private:
  static constexpr size_t kBatchesAfterShuffle = 2;

  // If an evaluation follows, the shuffle was for that.
  void note_evaluation(const model::Layer& /*layer*/) {
    if (after_shuffle_.empty() && training().is_graph_off()) shuffle_.op = nullptr;
  }

  void shuffled(const Call& call) {
    // A RandomSampler shuffles once more at the end of an epoch, and uses none of that.
    if (!after_shuffle_.empty()) before_shuffle_ = std::exchange(after_shuffle_, {});
    shuffle_.take_head_of(call);
  }

  void trained_on(const Batch& batch, const TrainingEvent& step,
                  std::span<const model::SteppedParameter> /*all*/) override {
    if (run().progress().of(step.updater).steps == 1) {
      optimizer_ = step.updater;
      before_shuffle_.clear();
      after_shuffle_.clear();
    }
    if (step.updater != optimizer_) return;
    check_order(batch);
    check_pairs(batch);
    latest_ = batch;
  }

  void check_order(const Batch& batch) {
    if (shuffle_.op == nullptr || after_shuffle_.size() == kBatchesAfterShuffle) return;
    after_shuffle_.push_back(batch.fingerprint);
    if (after_shuffle_ != before_shuffle_ || after_shuffle_.front() == after_shuffle_.back())
      return;
    Finding finding =
        finding_at(false, "Each shuffle gives the batches in the same order", shuffle_);
    add_related(finding, "batch", batch.layer);
    finding.add("measured",
                fmt::format("the first {} batches after two shuffles had the same statistics",
                            kBatchesAfterShuffle));
    finding.add("fix",
                "Call the sampler's set_epoch() before each epoch, and seed generators only once.");
    report(std::move(finding));
  }

  // A program that makes several steps on purpose uses one tensor for them.
  void check_pairs(const Batch& batch) {
    if (batch.fingerprint == latest_.fingerprint) {
      has_come_again_ = batch.storage != latest_.storage;
      return;
    }
    pairs_ = std::exchange(has_come_again_, false) ? pairs_ + 1 : 0;
    if (pairs_ != kTimesToReport) return;
    Finding finding = finding_at(false, "Each batch arrives more than once in a row", batch.layer);
    add_related(finding, "backward", run().last_backward());
    finding.add("measured",
                fmt::format("{} batches in a row were each followed by a copy", pairs_));
    finding.add(
        "fix",
        "Give each worker its own share of the data and its own seed, with get_worker_info().");
    report(std::move(finding));
  }

  uint64_t optimizer_ = 0;  // the newest
  Batch latest_;
  bool has_come_again_ = false;
  int pairs_ = 0;
  Call shuffle_;
  std::vector<uint64_t> before_shuffle_;  // the first batches after the one before
  std::vector<uint64_t> after_shuffle_;
};

// The ranks among which DDP averages the gradients all compute the same ones.
class RanksShareBatches final : public BatchRule {
 public:
  explicit RanksShareBatches(const Context& context) : BatchRule(context) {}

  std::any take_result() override {
    // Independent jobs under one launcher may each have a group of one, with the same name.
    const bool has_peers = decode_ranks(own_.group.text()).size() > 1;
    return has_peers && own_.batches.size() == kTimesToReport ? own_ : std::any();
  }
  void add_result(std::any& result) override {
    const Rank& rank = std::any_cast<Rank&>(result);
    const Rank& first = first_in_group_.try_emplace(rank.group.id(), rank).first->second;
    if (first.layer.thread.rank == rank.layer.thread.rank || first.batches != rank.batches) return;
    if (shared_ == nullptr) shared_ = &first;
    sharing_.push_back(rank.layer.thread.rank);
  }
  void check_job(const model::Job& /*job*/, Report& /*report*/) override {
    if (shared_ == nullptr) return;
    Finding finding = finding_at(false, "The ranks all train on the same batches", shared_->layer);
    add_other_ranks(finding, sharing_);
    add_related(finding, "backward", shared_->backward);
    finding.add("measured", fmt::format("the first {} batches had the same statistics on each",
                                        kTimesToReport));
    finding.add("fix",
                "Give each rank its own data, with a DistributedSampler or a seed that depends on "
                "the rank.");
    report(std::move(finding));
  }

 private:
  struct Rank {
    Symbol group{};
    Call layer{};
    Call backward{};
    std::vector<uint64_t> batches{};
  };

  void trained_on(const Batch& batch, const TrainingEvent& /*step*/,
                  std::span<const model::SteppedParameter> all) override {
    if (own_.batches.size() == kTimesToReport || all.empty() || all.front().seen.replicas.empty())
      return;
    // An input that never changes may be a model's positions, and not its data.
    if (!own_.batches.empty() && own_.batches.back() == batch.fingerprint) return;
    std::tie(own_.group, own_.layer) = std::tie(all.front().seen.replicas, batch.layer);
    own_.backward = run().last_backward();
    own_.batches.push_back(batch.fingerprint);
  }

  Rank own_;
  std::map<uint32_t, Rank> first_in_group_;
  const Rank* shared_ = nullptr;
  std::vector<int> sharing_;
};

}  // namespace simple_trace::rules
