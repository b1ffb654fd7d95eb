#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "rules/nan/line_searches.h"
#include "rules/nan/loss_scaler.h"
#include "rules/nan/pending_harms.h"
#include "rules/nan/responses.h"
#include "rules/nan/taint_tracker.h"

namespace simple_trace::rules::nan {

// The program may read a mask or a placeholder, or keep one in a parameter, as long as no op has
// turned it into another kind of non-finite value.
Taint unintended(TaintTracker::Taints taints);

// Finds the calls at which NaN and Inf affect the program, and says how certain each harm is.
class HarmFinder {
 public:
  struct Listener {
    std::function<void(Harm)> on_harm;
    std::function<bool(const Origin&)> was_reported;
    std::function<bool()> has_diverged;
  };

  // If a finding `raises`, harms wait only for a response that the program is likely to make.
  HarmFinder(model::Run& run, TaintTracker& tracker, bool raises, Listener listener)
      : run_(run), tracker_(tracker), raises_(raises), listener_(std::move(listener)) {}

  // For a call that has returned: before its results get their taints, and after.
  void judge_inputs(const TaintTracker::Context& context);
  void judge_results(const Call& call);
  void begin_backward(const model::BackwardPass& pass);
  void finish();
  PendingHarms& pending() { return pending_; }

 private:
  void judge_failure(const TaintTracker::Context& context);
  void judge_reading(const Call& call);
  void judge_threshold(const Call& call);
  // A parameter, or a running statistic of a norm layer.
  [[nodiscard]] bool is_weight(const Value& result) const;
  // The positions of the results that are weights, and are getting their first NaN.
  [[nodiscard]] std::vector<size_t> weights_turning_nan(const Call& call) const;
  void judge_writing(const Call& call);
  void note_new_weights(Harm harm, bool has_nan);
  void judge_optimizer_state(const Call& call, const TensorInfo& result);
  void judge_new_data(const Call& call);
  // For harm that nothing which the program does later can explain.
  void note_plain_harm(Harm harm);

  model::Run& run_;
  TaintTracker& tracker_;
  bool raises_;
  Listener listener_;
  LossScaler scaler_;
  PendingHarms pending_{scaler_, listener_.on_harm};
  Responses responses_{pending_};
  LineSearches line_searches_{run_.storages, tracker_, pending_};
  std::vector<size_t> turned_nan_;  // in the call that is being judged
  std::optional<Harm> possible_root_;
  bool device_failed_ = false;
};

}  // namespace simple_trace::rules::nan
