#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "analysis/flow/nesting.h"
#include "analysis/nan/taint_tracker.h"

namespace simple_trace::analysis {

// Finds the origins of NaN and Inf that do harm in one process, from its events, live or recorded.
// docs/nan.md gives the rules.
class NanSearch {
 public:
  // One op at one source line, and how often it was an origin.
  struct OriginSite {
    Origin first;
    uint64_t times = 0;
    bool harmful = false;
  };

  NanSearch();
  NanSearch(const NanSearch&) = delete;
  NanSearch& operator=(const NanSearch&) = delete;

  void call_into(const Call& call);
  void step_out(const Call& call);
  // Decides the cases that were waiting for the end of their step, in case a loss scaler skipped
  // it.
  void finish();

  // In the order in which they were found, with at most one for each OriginSite.
  [[nodiscard]] const std::vector<Harm>& harms() const { return harms_; }
  [[nodiscard]] std::vector<const OriginSite*> harmless() const;
  [[nodiscard]] bool saw_nothing() const { return origin_sites_.empty(); }
  // The first and the newest collectives to which this rank gave NaN or Inf.
  [[nodiscard]] const std::map<Exchange, Taint>& sent() const { return sent_; }

 private:
  using SiteKey = std::tuple<uint32_t, uint32_t, int32_t, Phase>;

  static SiteKey key_of(const Origin& origin);
  TaintTracker::Context context_of(const Call& call);
  void judge_root(const Call& call);
  void judge_reading(const TaintTracker::Context& context);
  void judge_writing(const Call& call);
  void follow_scaler(const Call& call);
  void note_harm(const Taint& taint, std::string what, const Call& at);
  // For harm that a loss scaler may yet explain.
  void harm_unless_skipped(const Taint& taint, std::string what, const Call& at);
  [[nodiscard]] bool was_skipped(const Origin& origin) const;

  TaintTracker tracker_;
  flow::Nesting nesting_;
  std::map<SiteKey, OriginSite> origin_sites_;
  std::vector<Harm> harms_;
  std::map<Exchange, Taint> sent_;
  bool device_failed_ = false;
  uint64_t newest_origin_ = 0;

  std::optional<Harm> possible_root_;
  std::vector<Harm> undecided_;
  Taint overflow_in_step_;
  uint64_t skipped_through_ = 0;  // the newest origin that a loss scaler has thrown away
  int skips_in_a_row_ = 0;
};

}  // namespace simple_trace::analysis
