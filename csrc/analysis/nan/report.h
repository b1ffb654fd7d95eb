#pragma once

#include <span>
#include <string>
#include <vector>

#include "analysis/nan/search.h"
#include "event/gaps.h"

namespace simple_trace::analysis {

struct NanReport {
  std::span<const Harm> findings;
  std::span<const NanSearch::OriginSite* const> harmless;
  bool lists_harmless = false;
  bool trimmed = false;  // the events began in the middle of the run, because of `keep`
  std::span<const GapCount> gaps{};
  std::vector<int> missing_ranks{};
  bool lacks_ranks = false;  // the whole job was asked about
  std::vector<std::string> notes{};
};

// One screen, with no newline at its end.
std::string finding_text(const Harm& finding, bool trimmed = false);
std::string report_text(const NanReport& report);
std::string report_json(const NanReport& report);

}  // namespace simple_trace::analysis
