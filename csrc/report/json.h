#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "report/report.h"

namespace simple_trace {

using Json = nlohmann::ordered_json;

// Null for the empty name, which means that it is unknown.
Json name_json(Symbol name);
// A call as docs/command.md describes it. Only a call that `returned` has outputs.
Json call_json(const Call& call, bool returned);
Json finding_json(const Finding& finding);
// Adds "incomplete" and "not_checked".
void add_coverage(Json& json, const Coverage& coverage);
// Adds those, and the details behind them: "no_figures", "missing_ranks" and "notes".
void add_blind_spots(Json& json, const Report& report);
// What `simple-trace check --json` prints.
Json check_json(const Report& report);

// On one line, and strictly valid even if a name is not UTF-8.
std::string json_text(const Json& json);
std::string call_json_text(const Call& call, bool returned);

}  // namespace simple_trace
