#include "sinks/line_logger.h"

#include <spdlog/details/null_mutex.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>

#include <stdexcept>

namespace simple_trace {
namespace {

// spdlog's own sinks write through stdio, which splits long lines and repeats its buffer at a fork.
class WholeLineSink final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  explicit WholeLineSink(std::shared_ptr<const LineWriter> writer) : writer_(std::move(writer)) {}

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    line_.clear();
    formatter_->format(message, line_);
    writer_->write({line_.data(), line_.size()});
  }
  void flush_() override {}

  std::shared_ptr<const LineWriter> writer_;
  spdlog::memory_buf_t line_;
};

}  // namespace

std::shared_ptr<spdlog::logger> make_line_logger(std::shared_ptr<const LineWriter> writer,
                                                 const std::string& pattern) {
  auto logger = std::make_shared<spdlog::logger>(
      "simple-trace", std::make_shared<WholeLineSink>(std::move(writer)));
  logger->set_pattern(pattern);
  logger->set_error_handler([](const std::string& reason) { throw std::runtime_error(reason); });
  return logger;
}

}  // namespace simple_trace
