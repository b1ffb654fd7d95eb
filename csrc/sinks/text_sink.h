#pragma once

#include <memory>
#include <string>

#include "sinks/line_logger.h"
#include "sinks/text_format.h"
#include "trace/event.h"

namespace simple_trace {

// Writes each event as a line, at once.
class TextSink final : public Sink {
 public:
  TextSink(std::shared_ptr<const LineWriter> writer, const TextStyle& style);

  void call_into(const Call& call) override;
  void step_out(const Call& call) override;

 private:
  void write_line();

  std::shared_ptr<spdlog::logger> logger_;
  TextStyle style_;
  std::string line_;
};

}  // namespace simple_trace
