#pragma once

#include <string>
#include <string_view>

namespace simple_trace::rules {

// Passes a report from a test's child process to the pytest plugin, as a line of JSON in a file
// that the plugin has made. The caller prints it as well, so a failure is ignored.
void add_to_spool(const std::string& path, bool is_certain, std::string_view report);

}  // namespace simple_trace::rules
