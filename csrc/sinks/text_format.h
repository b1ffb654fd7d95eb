#pragma once

#include <string>

#include "trace/details.h"
#include "trace/event.h"

namespace simple_trace {

struct TextStyle {
  Details details;
  bool ipex = false;
  bool colour = false;
};

// The two lines of the text trace, appended to `out` without a newline.
void append_call_line(std::string& out, const Call& call, const TextStyle& style);
void append_step_out_line(std::string& out, const Call& call, const TextStyle& style);

}  // namespace simple_trace
