#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/coverage.h"
#include "event/finding.h"
#include "event/gaps.h"

// How findings describe calls, and how they are printed.
namespace simple_trace {

// aten::mm (#12), called through aten::matmul (#11)
std::string op_title(const Call& call, const std::optional<Call>& outermost = {});
// Empty for the labels of torch's optimizers and wrappers, which only repeat the phase or the
// module.
std::string_view label_text(const Where& where);
// "step 3" between those two, or nothing at all if the step is unknown.
std::string step_text(const Where& where, std::string_view before, std::string_view after = "");
// aten::mm (backward) in Net.fc [label] at library.py:12 from train.py:40
std::string location_text(const Op& op, const Where& where);
// One sentence, with no full stop.
std::string gap_text(const GapCount& gap);

// "Net.fc.weight", "the gradient of Net.fc.weight" or "the exp_avg of Net.fc.weight", or empty.
std::string parameter_text(const TensorInfo& tensor);

// Adds the site's file and line, and the text of that line if it can be had.
void add_source(Finding& finding, std::string_view name, const Site& site);
// Adds the line in the user's own code too, if that is another.
void add_sources(Finding& finding, std::string_view name, const Site& site);
// Adds the call's rank, step, phase, module and source lines.
void add_location(Finding& finding, const Call& call);
// The same for a finding whose heading has named the rank.
void add_location_without_rank(Finding& finding, const Call& call);
// Says that these ranks have the same finding. It adds nothing if there are none.
void add_other_ranks(Finding& finding, std::vector<int> ranks);
// Adds the call's arguments, with one line for each tensor and its statistics, and their
// parameters.
void add_inputs(Finding& finding, const Call& call);

// Several lines, each of which ends with a newline.
std::string finding_text(const Finding& finding);
// The same without the last newline.
std::string finding_message(const Finding& finding);

// A device that was not read is a loss. The inside of a captured graph is never seen.
void add_gaps(std::span<const GapCount> gaps, Coverage& coverage);

// A sentence for each reason why something was not checked.
std::vector<std::string> unchecked_lines(const Coverage& coverage);

// What the rules found in the recordings of a job, and what they could not see there.
struct Report {
  std::vector<Finding> findings{};
  Coverage coverage{};
  std::string extent{};  // a sentence that says how much was read
  std::vector<GapCount> gaps{};
  std::vector<int> missing_ranks{};
  std::vector<std::string> notes{};
  // For the subcommand of a single rule: text to follow the findings, and more fields of JSON.
  std::string appendix{};
  nlohmann::ordered_json extra_json = nlohmann::ordered_json::object();
};

inline constexpr std::string_view kNothingFound = "Nothing was found.";
inline constexpr std::string_view kRestShowsNoFault = "The rest shows no fault.";

// `all_clear` is the sentence for a report that has no findings and has lost nothing.
std::string report_text(const Report& report, std::string_view all_clear);

}  // namespace simple_trace
