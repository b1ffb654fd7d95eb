#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>

#include "event/call.h"
#include "event/gaps.h"

namespace simple_trace {

// A call as docs/command.md describes it. Only a `returned` call has outputs.
nlohmann::ordered_json call_json(const Call& call, bool returned);

nlohmann::ordered_json gaps_json(std::span<const GapCount> gaps);

// On one line, and strictly valid even if a name is not UTF-8.
std::string json_text(const nlohmann::ordered_json& json);
std::string call_json_text(const Call& call, bool returned);

}  // namespace simple_trace
