#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/symbol.h"

// A report quotes a source line only if the file still has the line that ran. A site holds a
// fingerprint of the line instead of its text, so that a recording gives no source code away.
namespace simple_trace {

// Without their surrounding space. Empty if the file cannot be read, or is huge.
std::vector<std::string> lines_in(const std::string& file);

// For Site::text. With no line, it is a fingerprint that nothing matches.
Symbol fingerprint_of(std::optional<std::string_view> line);

// Unlike the time of the last write, this one cannot be set back, as `cp -p` does.
int64_t last_change_ns(const std::string& file);
bool is_since_start_of_process(int64_t time_ns);
// For a run that is being read. A line with no fingerprint is quoted only if its file is older.
void note_start_of_run(int64_t time_ns);

// What a report shows for a line. `known` is its text or its fingerprint, if the site has either.
std::string quoted_line(Symbol file, int line, Symbol known);

}  // namespace simple_trace
