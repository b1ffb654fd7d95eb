#include "sinks/messages.h"

#include <spdlog/logger.h>

#include "sinks/line_logger.h"

namespace simple_trace {

void report(std::string_view message) {
  try {
    auto writer = std::make_shared<LineWriter>(Console::Err, console_descriptor(Console::Err));
    make_line_logger(std::move(writer), "%n: %v")->warn("{}", message);
  } catch (const std::exception&) {
    return;  // there is nowhere left to say it
  }
}

}  // namespace simple_trace
