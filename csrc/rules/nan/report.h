#pragma once

#include <span>

#include "report/report.h"
#include "rules/nan/search.h"

// Puts the results of the NaN search into words, and into the JSON that docs/nan.md describes.
namespace simple_trace::rules::nan {

using Harmless = std::span<const NanSearch::OriginSite* const>;

Finding finding_for(const Harm& harm);
// Gives the report of the subcommand `nan` its own parts. Without `all`, harmless origins are only
// counted.
void complete_report(Report& report, Harmless sites, bool all);

}  // namespace simple_trace::rules::nan
