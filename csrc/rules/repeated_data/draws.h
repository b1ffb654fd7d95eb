#pragma once

#include <bit>
#include <set>

#include "base/mailbox.h"
#include "base/text.h"
#include "check/rule.h"
#include "event/digest.h"

namespace simple_trace::rules {

// The fingerprint of what a random op has drawn. It is 0 if another draw could have the same
// statistics, as two masks or two permutations do.
inline uint64_t fingerprint_of_draw(const Call& call, const model::Training& training) {
  if (call.op->has(Fact::Shuffles, Fact::HasDropout)) return 0;
  const TensorInfo* result = model::tensor_in(call.results, 0);
  const stats::Summary* stats = result != nullptr ? training.stats_of(*result) : nullptr;
  if (stats == nullptr) return 0;
  constexpr double kFewestValues = 16;
  const bool is_distinct = stats->max != std::round(stats->max) ||
                           std::min(stats->max - stats->min, result->elements()) >= kFewestValues;
  // A single number has no fingerprint, but it is its own maximum.
  return is_distinct ? extend_hash(training.values().fingerprint_of(*result),
                                   std::bit_cast<uint64_t>(stats->max))
                     : 0;
}

// A line of the training loop draws its first numbers again.
class RepeatedDraws final : public Rule {
 public:
  explicit RepeatedDraws(const Context& context) : Rule(context) {
    subscribe(events().ran_forward.of(Fact::Random), &RepeatedDraws::ran_forward);
    subscribe(events().stepped, &RepeatedDraws::stepped);
  }

 private:
  static constexpr size_t kMostLines = 10'000;
  static constexpr int kFewestRepeats = 2;
  // A line that draws nothing for more steps than this is no part of the loop.
  static constexpr int64_t kLongestPause = 6;

  struct Line {
    uint64_t first;
    int64_t latest_step;
    int64_t steps = 1;  // in which it has drawn
    int repeats = 0;
  };

  void ran_forward(const Call& call) {
    if (training().is_graph_off()) return;
    const uint64_t draw = fingerprint_of_draw(call, training());
    if (draw == 0) return;
    const int64_t step = training().steps();
    empty_if_full(lines_, kMostLines, "lines that draw random numbers", run().coverage);
    Line& line = lines_.try_emplace(call.where.site, draw, step).first->second;
    const int64_t pause = step - std::exchange(line.latest_step, step);
    if (pause > kLongestPause) line = {draw, step};
    if (pause == 0 || pause > kLongestPause) return;
    line.repeats += draw == line.first ? 1 : 0;
    if (++line.steps < kTimesToReport || line.repeats < kFewestRepeats) return;
    Finding finding =
        finding_at(false, op_title(call) + " draws the same numbers again and again", call);
    finding.add("measured", fmt::format("its first draw came back {} times in {} steps",
                                        std::exchange(line.repeats, 0), line.steps));
    finding.add("fix", "Seed the generator once, before the loop.");
    report(std::move(finding));
  }

  // A sweep rightly starts each of its runs from one seed.
  void stepped(const TrainingEvent& step, std::span<const model::SteppedParameter> /*all*/) {
    if (run().progress().of(step.updater).steps == 1) lines_.clear();
  }

  std::unordered_map<const Site*, Line> lines_;
};

// Two workers that were started one after the other begin with the same draws. Those further apart
// may rightly do so, since one can take the other's samples in the next epoch.
class WorkersDrawAlike final : public Rule {
 public:
  explicit WorkersDrawAlike(const Context& context) : Rule(context) {
    subscribe(events().ran_forward.of(Fact::Random), &WorkersDrawAlike::ran_forward);
    if (context.setup.is_live) mailbox::open();
  }

  std::any take_result() override { return own_.draws == kDraws ? own_ : std::any(); }
  void add_result(std::any& result) override {
    const Worker& worker = std::any_cast<Worker&>(result);
    empty_if_full(keys_, kMostWorkers, "workers", run().coverage);
    keys_.insert(worker.key(0));
    if (!repeating_ && (keys_.contains(worker.key(-1)) || keys_.contains(worker.key(1))))
      repeating_ = worker;
  }
  void check_job(const model::Job& /*job*/, Report& /*report*/) override {
    if (repeating_) report_worker(*repeating_);
  }

 private:
  static constexpr int kDraws = 2;
  static constexpr size_t kMostWorkers = 100'000;

  struct Worker {
    Call first{};
    int64_t number = 0;  // as in "process-3/"
    uint64_t fingerprint = Digest::kOfNothing;
    int draws = 0;

    // For the worker that is so many after it, if that has the same draws.
    [[nodiscard]] std::string key(int64_t after) const {
      return fmt::format("{} {} {}", fingerprint, first.thread.rank, number + after);
    }
  };

  void ran_forward(const Call& call) {
    if (own_.draws == kDraws || !call.thread.is_in_worker()) return;
    const uint64_t draw = fingerprint_of_draw(call, training());
    if (draw == 0) return;
    const std::string_view name =
        call.thread.name.text().substr(0, call.thread.name.text().find('/'));
    const std::optional<int64_t> number = parse_integer(name.substr(name.rfind('-') + 1));
    // A process that has made a model is no DataLoader's worker, and may share a seed on purpose.
    has_model_ |= call.results[0].tensor.is_parameter();
    if (!number || has_model_) return;
    if (own_.draws == 0) std::tie(own_.first, own_.number) = std::pair(call.head(), *number);
    own_.fingerprint = extend_hash(own_.fingerprint, draw);
    if (++own_.draws == kDraws && context().setup.is_live) compare_with_living_workers();
  }

  void compare_with_living_workers() {
    mailbox::post(mailbox::Topic::Draws, own_.key(0));
    const std::vector<std::string> keys = mailbox::read(mailbox::Topic::Draws);
    // Only the second to post a fingerprint reports it.
    const auto own = std::ranges::find(keys, own_.key(0));
    const std::string start = fmt::format("{} ", own_.fingerprint);
    std::vector<std::string> earlier;
    std::copy_if(keys.begin(), own, std::back_inserter(earlier),
                 [&](const std::string& key) { return key.starts_with(start); });
    if (earlier.size() == 1 && (earlier[0] == own_.key(-1) || earlier[0] == own_.key(1)))
      report_worker(own_);
  }

  void report_worker(const Worker& worker) {
    Finding finding =
        finding_at(false, "Workers draw the same random numbers as each other", worker.first);
    finding.add("measured",
                fmt::format("the first {} draws of two workers had the same statistics", kDraws));
    finding.add("fix",
                "Use torch's default generator, which each worker seeds anew, or seed your own "
                "from get_worker_info().seed.");
    report(std::move(finding));
  }

  Worker own_;
  bool has_model_ = false;
  std::set<std::string> keys_;
  std::optional<Worker> repeating_;
};

}  // namespace simple_trace::rules
