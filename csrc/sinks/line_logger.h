#pragma once

#include <memory>
#include <string>

#include "sinks/line_writer.h"

namespace spdlog {
class logger;
}

namespace simple_trace {

// A logger for one thread that lays each message out by spdlog's `pattern` and gives it to `writer`
// as one line. It is outside spdlog's registry, which belongs to the user's program, and it throws
// when the writer does.
std::shared_ptr<spdlog::logger> make_line_logger(std::shared_ptr<const LineWriter> writer,
                                                 const std::string& pattern);

}  // namespace simple_trace
