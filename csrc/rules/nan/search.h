#pragma once

#include <map>
#include <vector>

#include "check/findings.h"
#include "rules/nan/harm_finder.h"
#include "rules/nan/unused_results.h"
#include "rules/nan/worker_outputs.h"

namespace simple_trace::rules::nan {

// Finds the origins of NaN and Inf that do harm in one process, from its events, live or recorded.
// docs/nan.md gives the rules.
class NanSearch {
 public:
  // One op at one source line, and how often it was an origin.
  struct OriginSite {
    Origin first;
    uint64_t times = 0;
    uint64_t reported_at = 0;  // the serial of the newest origin when it did harm, or 0
    bool is_hinted = false;
    bool was_only_read = false;
    bool has_finding = false;  // and was not passed over as a consequence
  };

  // What a search has found, which outlasts the search.
  struct Outcome {
    std::vector<Harm> harms;
    std::vector<WorkerOutput> worker_outputs;
    // The first and the newest collectives to which this rank gave NaN or Inf.
    std::map<CollectiveId, Taint> sent;
    std::vector<OriginSite> harmless;
  };

  NanSearch(model::Run& run, const Setup& setup);

  void begin(const Call& given, model::Owner owner);
  void end(const Call& given, model::Owner owner);
  void begin_backward(const model::BackwardPass& pass) { finder_.begin_backward(pass); }
  // Decides the harms that were waiting for the program's response.
  void decide_pending() { finder_.pending().decide_all(run_.has_failed()); }
  // The same, with the results that no op has used.
  void finish();

  // Lets the lines that have been reported be reported again: for values that they make from now
  // on, or with `even_for_old_values` for any.
  void report_again(bool even_for_old_values);

  // For an origin that is being reported because a worker has passed its values on.
  void drop_hints_for(const Origin& origin) { claim_hint(origin); }

  // In the order in which they were found, with at most one hint, one certain harm and one repeat
  // for each OriginSite. A live search takes them away as they come.
  std::vector<Harm> harms;
  std::vector<WorkerOutput> worker_outputs;
  // If it is set, it is told of each new origin that is not ignored.
  std::function<void(const std::shared_ptr<Origin>&)> on_origin;

  // Call it last, after finish().
  Outcome take_outcome();
  [[nodiscard]] const TaintTracker& tracker() const { return tracker_; }
  [[nodiscard]] bool saw_nothing() const { return origin_sites_.empty(); }

 private:
  TaintTracker::Context context_of(const Call& call) { return {call, run_.outermost(call)}; }
  void follow_unused_results(const Call& call);
  void hint_at_unused_results();
  void report_new_origins(const Call& call);
  void note_worker_output(const Call& call, const TensorInfo& tensor);
  void note_origin(const std::shared_ptr<Origin>& made);
  [[nodiscard]] bool was_reported(const Origin& origin) const;
  // Whether a report that was made when `serial` was the newest origin still stands for this one.
  [[nodiscard]] bool stands_for(uint64_t serial, const Origin& origin) const;
  // Each line gets one hint. Returns whether that is still to come.
  bool claim_hint(const Origin& origin);
  void note_harm(Harm harm);

  model::Run& run_;
  const Setup& setup_;
  bool is_worker_;                  // then it keeps its outputs
  std::vector<Taint> new_origins_;  // with Setup::reports_every_nan
  UnusedResults unused_results_;
  TaintTracker tracker_;
  HarmFinder finder_;
  Call followed_copy_;
  std::map<SiteKey, OriginSite> origin_sites_;
  std::map<CollectiveId, Taint> sent_;
  uint64_t diverged_at_ = 0;  // like OriginSite::reported_at
  int64_t diverged_in_step_ = 0;
  uint64_t reports_again_after_ = 0;
};

struct JobHarm {
  Harm harm;
  std::vector<int> other_ranks;  // on which the same op at the same line did harm too
};

// Puts together what the search has found in each process of a job, earliest first. Values that a
// rank received are traced to the rank that sent them. Collectives are matched by their order, not
// by clocks.
std::vector<JobHarm> harms_across_ranks(std::span<const NanSearch::Outcome> processes);

}  // namespace simple_trace::rules::nan
