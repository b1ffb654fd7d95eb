#pragma once

#include <string>
#include <string_view>

namespace simple_trace {

// Tells the user something on stderr, as "simple-trace: ...". It may call into Python, so hold no
// lock. A failure to write is ignored.
void report(std::string_view message);

// For a caller that may hold a lock: the next report_queued() says it, with any detail in brackets.
// A message is said only once until forget_reported().
void report_later(std::string message, std::string_view detail = {});
void report_queued();
void forget_reported();

}  // namespace simple_trace
