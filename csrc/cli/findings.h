#pragma once

#include "analysis/analysis.h"
#include "recording/read/job.h"

namespace simple_trace::cli {

// Runs an analysis that `kind` has made over a job. For `check`, the findings of the folder's
// troubled earlier runs follow. Throws if a recording lacks what another kind needs. `warns` is
// whether to print the reader's warnings.
Report find_in(const recording::Job& job, const analysis::Kind& kind, analysis::Analysis& analysis,
               const std::vector<std::string>& ignored, bool warns);

}  // namespace simple_trace::cli
