#include "check/findings.h"

#include <spdlog/fmt/fmt.h>

#include <utility>

#include "report/report.h"

namespace simple_trace::rules {
namespace {

Where location_of(const Finding& finding) {
  return finding.calls.empty() ? Where{} : finding.calls.front().call.where;
}

int rank_of(const Finding& finding) {
  return finding.calls.empty() ? process::kNoRank : finding.calls.front().call.thread.rank;
}

}  // namespace

bool Findings::is_ignored(const Finding& finding) const {
  return setup_.ignored->covers(finding.rule, location_of(finding));
}

void Findings::add(Finding finding) {
  if (!finding.was_asked_for) {
    if (is_ignored(finding)) return;
    finding.add("rule", fmt::format("{0} (see simple-trace explain {0})", finding.rule));
    if (const std::string value = IgnoreList::value_for(location_of(finding)); !value.empty())
      finding.add("to drop", (setup_.is_live ? "ignore=" : "--ignore=") + value);
  }
  findings_.push_back(std::move(finding));
}

std::optional<size_t> Findings::first_at_place_of(const Finding& finding) {
  constexpr size_t kMostOfOneRule = 20;
  const Site& site = *location_of(finding).site;
  const Symbol parameter = finding.parameters.empty() ? Symbol() : finding.parameters.front();
  const Place place(site.file.id(), site.line, site.caller_line, parameter.id());
  auto& places = places_[{finding.rule, finding.certain}];
  if (const auto known = places.find(place); known != places.end()) return known->second;
  if (places.size() < kMostOfOneRule) return places[place] = place_count_++;
  note_left_out(finding.rule);
  return std::nullopt;
}

void Findings::add_once(Finding finding) {
  const size_t next = place_count_;
  if (!is_ignored(finding) && first_at_place_of(finding) == next) add(std::move(finding));
}

void Findings::merge(Finding finding) {
  const std::optional<size_t> first = first_at_place_of(finding);
  if (first == findings_.size()) return findings_.push_back(std::move(finding));
  const int rank = rank_of(finding);
  if (first && rank != process::kNoRank && rank != rank_of(findings_[*first]))
    other_ranks_[*first].insert(rank);
}

void Findings::note_left_out(std::string_view rule) {
  coverage_.skip(rule, "it has more findings than are reported: mend these first");
}

std::vector<Finding> Findings::take() {
  for (const auto& [index, ranks] : std::exchange(other_ranks_, {}))
    add_other_ranks(findings_[index], {ranks.begin(), ranks.end()});
  return std::exchange(findings_, {});
}

}  // namespace simple_trace::rules
