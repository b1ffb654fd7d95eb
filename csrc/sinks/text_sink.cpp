#include "sinks/text_sink.h"

#include <spdlog/logger.h>

namespace simple_trace {

TextSink::TextSink(std::shared_ptr<const LineWriter> writer, const TextStyle& style)
    : logger_(make_line_logger(std::move(writer), "%v")), style_(style) {}

void TextSink::call_into(const Call& call) {
  append_call_line(line_, call, style_);
  write_line();
}

void TextSink::step_out(const Call& call) {
  append_step_out_line(line_, call, style_);
  write_line();
}

void TextSink::write_line() {
  logger_->log(spdlog::level::info, spdlog::string_view_t(line_));
  line_.clear();
}

}  // namespace simple_trace
