#pragma once

#include <optional>
#include <string>
#include <vector>

#include "event/finding.h"
#include "event/gaps.h"

// How findings describe calls, and how they are printed.
namespace simple_trace {

// aten::mm (#12), called through aten::matmul (#11)
std::string op_title(const Call& call, const std::optional<Call>& outermost = {});
// aten::mm (backward) in Net.fc at model.py:12
std::string location_text(const Op& op, const Where& where);
// One sentence, with no full stop.
std::string gap_text(const GapCount& gap);

// Adds a file and line, and the text of that line if the file can be read.
void add_source(Finding& finding, std::string_view name, Symbol file, int line);
// Adds the call's rank, step, phase, module and source lines.
void add_location(Finding& finding, const Call& call);
// Adds the call's arguments, with one line for each tensor and its figures.
void add_inputs(Finding& finding, const Call& call);

// Several lines, each of which ends with a newline.
std::string finding_text(const Finding& finding);

// What an analysis found in the recordings of a job, and what it could not see there.
struct Report {
  std::vector<Finding> findings{};
  std::vector<GapCount> gaps{};
  std::vector<int> missing_ranks{};
  bool lacks_ranks = false;  // some are missing although the whole job was asked about
  bool trimmed = false;      // `keep` has dropped the start of a recording
  std::vector<std::string> notes{};
};

// `all_clear` is the sentence for a report that has no findings and misses nothing.
std::string report_text(const Report& report, std::string_view all_clear);

}  // namespace simple_trace
