#pragma once

#include <string_view>

namespace simple_trace {

// Tells the user something on stderr, as "simple-trace: ...". It may call into Python, so hold no
// lock. A failure to write is ignored.
void report(std::string_view message);

}  // namespace simple_trace
