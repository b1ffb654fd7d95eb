#pragma once

#include <fcntl.h>

#include <system_error>

#include "base/line_writer.h"
#include "report/json.h"

namespace simple_trace::rules {

// Passes a report from a test's child process to the pytest plugin, as a line of JSON in a file
// that the plugin has made. The caller prints it as well, so a failure is ignored.
inline void add_to_spool(const std::string& path, bool is_certain, std::string_view report) try {
  LineWriter(std::make_shared<OwnFile>(path, O_WRONLY | O_APPEND))
      .write(json_text(Json::array({is_certain, report})) + '\n');
} catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): pytest may have ended
}

}  // namespace simple_trace::rules
