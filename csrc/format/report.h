#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "event/call.h"
#include "event/gaps.h"

// The pieces from which reports describe one call. Fields are indented lines, each with its
// newline.
namespace simple_trace {

// aten::mm (#12), called through aten::matmul (#11)
std::string op_title(const Call& call, const std::optional<Call>& outermost);
// aten::mm (backward) in Net.fc at model.py:12
std::string location_text(const Op& op, const Where& where);
// One sentence, with no full stop.
std::string gap_text(const GapCount& gap);

std::string report_field(std::string_view name, std::string_view text);
// A source line, and its text if the file can be read.
std::string source_fields(std::string_view name, Symbol file, int line);
// Its rank, step, phase, module and source lines, with their text if the files can be read.
std::string location_fields(const Call& call);
// Its arguments, a tensor to a line, with any figures.
std::string input_fields(const Call& call);

}  // namespace simple_trace
