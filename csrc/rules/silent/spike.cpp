// One loss is far above all before it.

#include <spdlog/fmt/fmt.h>

#include <cmath>

#include "base/mix.h"
#include "report/report.h"
#include "rules/silent/rule.h"

namespace simple_trace::analysis::silent {
namespace {

constexpr int kFewestBefore = 8;
constexpr double kJump = 10;
// An op is followed from a smaller jump than the loss, since a square makes the two alike.
constexpr double kJumpOfOp = 3;
constexpr size_t kMostSeries = 1000;
constexpr size_t kMostRanges = 100'000;

// What one op's results at one line have been like.
struct Range {
  int64_t count = 0;
  double largest = 0;  // in magnitude
  double largest_norm = 0;
  double lowest_min = HUGE_VAL;
  double highest_min = -HUGE_VAL;

  // How the statistics lie outside it, or else empty.
  [[nodiscard]] std::string departure_of(const stats::Summary& stats) const {
    if (count < kFewestBefore) return "";
    if (const double size = magnitude(stats); size > kJumpOfOp * largest)
      return fmt::format("its largest magnitude is {:.3g}, and had been at most {:.3g}", size,
                         largest);
    if (stats.norm > kJumpOfOp * largest_norm)
      return fmt::format("its norm is {:.3g}, and had been at most {:.3g}", stats.norm,
                         largest_norm);
    // A divisor or a logarithm's argument goes wrong by coming close to zero.
    if (lowest_min > 0 &&
        stats.min * kJump * std::max(1.0, highest_min / lowest_min / kJump) < lowest_min)
      return fmt::format("its min is {:.3g}, and had been at least {:.3g}", stats.min, lowest_min);
    return "";
  }

  void add(const stats::Summary& stats) {
    ++count;
    largest = std::max(largest, magnitude(stats));
    largest_norm = std::max(largest_norm, stats.norm);
    lowest_min = std::min(lowest_min, stats.min);
    highest_min = std::max(highest_min, stats.min);
  }

  static double magnitude(const stats::Summary& stats) { return std::max(-stats.min, stats.max); }
};

class Spike final : public Rule {
 public:
  using Rule::Rule;

  void forget(uint64_t storage) override { marks_.forget(storage); }

  // A departure is handed on for as long as each result is out of its own range too.
  void computed(const Call& call) override {
    const TensorInfo* result = model::tensor_in(call.results, 0);
    if (call.where.phase != Phase::Forward || result == nullptr || !result->stats.summary ||
        !model::is_floating_point(*result))
      return;
    empty_if_full(ranges_, kMostRanges, "ranges of results", run().coverage);
    // One line often runs an op on a whole batch, and again on a statistic of it.
    const uint64_t variant =
        result->shape.size() +
        16 * static_cast<uint64_t>(result->shape.empty() ? 0 : result->shape.back() == 1);
    Range& range = ranges_[(uint64_t{call.where.site->id} << 32) | (uint64_t{call.op->id} << 8) |
                           (variant % 256)];
    std::string how = range.departure_of(*result->stats.summary);
    range.add(*result->stats.summary);
    if (how.empty()) return marks_.forget(result->storage);
    Mark first;
    for (const Value& argument : call.arguments) {
      const Mark* mark = marks_.find(argument);
      if (mark != nullptr && (!first || (*mark)->call.index < first->call.index)) first = *mark;
    }
    marks_.set(*result, first ? first : departure_at(call, std::move(how)));
  }

  // One line may call backward() for several models, or on a sum with a rare extra term.
  void ran_forward(const Call& call) override {
    const TensorInfo* result = model::tensor_in(call.results, 0);
    if (result == nullptr || !result->in_graph || result->trainable) return;
    if (result->elements() == 1) terms_ |= uint64_t{1} << (mix(call.where.site->id) % 64);
    for (const Value& argument : call.arguments) {
      if (model::has_storage(argument) && argument.tensor.trainable &&
          !argument.tensor.parameter.empty())
        last_parameter_ = {argument.tensor.storage, argument.tensor.offset};
    }
  }

  void backward_begins(std::span<const model::Loss> losses) override {
    for (const model::Loss& loss : losses) {
      if (!loss.value) continue;
      empty_if_full(series_, kMostSeries, "series of losses", run().coverage);
      const TensorInfo last{.storage = last_parameter_.storage, .offset = last_parameter_.offset};
      const model::Parameter* model = training().parameter_of(last);
      Series& series =
          series_[{loss.call.where.site, terms_, model != nullptr ? model->serial : 0}];
      const bool jumps = series.count >= kFewestBefore && series.highest > 0 &&
                         *loss.value >= kJump * series.highest;
      // A run that diverges jumps at every step.
      if (!std::exchange(series.has_jumped, jumps) && jumps) report(loss, series);
      ++series.count;
      series.highest = std::max(series.highest, std::abs(*loss.value));
    }
    marks_.clear();
    terms_ = 0;
  }

 private:
  struct Departure {
    Call call;
    std::string how;
  };
  using Mark = std::shared_ptr<const Departure>;
  struct Series {
    int64_t count = 0;
    double highest = 0;
    bool has_jumped = false;
  };

  Mark departure_at(const Call& call, std::string how) const {
    auto departure = std::make_shared<Departure>(Departure{call, std::move(how)});
    for (Value& argument : departure->call.arguments) {
      const stats::Summary* stats = model::has_storage(argument) && !argument.tensor.written
                                        ? training().stats_of(argument.tensor)
                                        : nullptr;
      if (stats != nullptr) argument.tensor.stats.summary = stats::Summary(*stats);
    }
    return departure;
  }

  void report(const model::Loss& loss, const Series& before) {
    const Mark* mark = marks_.find(loss.call.arguments[0]);
    const Call& at = mark != nullptr ? (*mark)->call : loss.call;
    Finding finding = finding_at(
        "spike", false,
        fmt::format("The loss jumps to {:.4g}{}, after {} losses of at most {:.4g}", *loss.value,
                    step_text(loss.call.where, " in "), before.count, before.highest),
        at);
    if (mark != nullptr) {
      finding.add("first", fmt::format("{} left its usual range: {}", op_title(at), (*mark)->how));
      add_inputs(finding, at);
      add_related(finding, "backward", loss.call);
    }
    finding.add("fix",
                "Look at this batch and at any divisor near zero, or else clip the gradients.");
    run().report(std::move(finding));
  }

  std::unordered_map<uint64_t, Range> ranges_;
  Marks<Mark> marks_{run()};
  uint64_t terms_ = 0;  // a bit for each line that has made a part of this pass's loss
  StorageSpan last_parameter_;
  std::map<std::tuple<const Site*, uint64_t, uint64_t>, Series> series_;
};

}  // namespace

std::unique_ptr<Rule> make_spike(Run& run) {
  return std::make_unique<Spike>(run);
}

}  // namespace simple_trace::analysis::silent
