#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "base/coverage.h"
#include "check/ignore_list.h"
#include "event/finding.h"

namespace simple_trace::rules {

// What the user has asked of the rules.
struct Setup {
  std::shared_ptr<const IgnoreList> ignored;
  bool is_live = false;
  bool reports_every_nan = false;  // as soon as it is made, whether or not it does harm
  bool lists_all = false;          // --all
};

// Gathers what rules report, leaving out what the user ignores and what repeats.
class Findings {
 public:
  Findings(const Setup& setup, Coverage& coverage) : setup_(setup), coverage_(coverage) {}

  void add(Finding finding);
  // Drops it if its rule has reported that line and parameter, or too many others.
  void add_once(Finding finding);
  // The same for what another process of the job has added, which notes that process's rank.
  void merge(Finding finding);
  void note_left_out(std::string_view rule);
  // From now on, the same lines may be reported again.
  void forget_lines() { places_.clear(); }

  [[nodiscard]] bool empty() const { return findings_.empty(); }
  std::vector<Finding> take();

 private:
  using Place = std::tuple<uint32_t, int32_t, int32_t, uint32_t>;

  // Gives the finding that was first at its place, as an index for merge(), or nothing if there is
  // no room for another place.
  std::optional<size_t> first_at_place_of(const Finding& finding);
  [[nodiscard]] bool is_ignored(const Finding& finding) const;

  const Setup& setup_;
  Coverage& coverage_;
  std::vector<Finding> findings_;
  // A rule's hints are counted apart, so that they leave room for its certain findings.
  std::map<std::pair<std::string, bool>, std::map<Place, size_t>> places_;
  size_t place_count_ = 0;
  std::map<size_t, std::set<int>> other_ranks_;
};

}  // namespace simple_trace::rules
