#pragma once

#include <memory>
#include <string>

#include "base/line_writer.h"
#include "event/call.h"
#include "event/consumer.h"

namespace simple_trace {

struct TextStyle {
  Details details;
  bool ipex = false;
  bool colour = false;
};

// The two lines of the text trace, appended to `out` without a newline.
void append_call_line(std::string& out, const Call& call, const TextStyle& style);
void append_step_out_line(std::string& out, const Call& call, const TextStyle& style);

// Writes each event as a line, at once.
class TextTrace final : public Consumer {
 public:
  TextTrace(std::shared_ptr<const LineWriter> writer, const TextStyle& style);

  void call_into(const Call& call) override;
  void step_out(const Call& call) override;
  void note_crash(const Crash& crash) const noexcept override;

 private:
  void write_line();

  std::shared_ptr<const LineWriter> writer_;
  std::shared_ptr<spdlog::logger> logger_;
  TextStyle style_;
  std::string line_;
};

}  // namespace simple_trace
