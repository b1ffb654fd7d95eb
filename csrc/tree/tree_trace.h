#pragma once

#include <mutex>

#include "base/line_writer.h"
#include "event/consumer.h"
#include "report/crash_line.h"
#include "tree/tree_printer.h"

namespace simple_trace::tree {

// Prints the tree of a running process. All its threads share one.
class TreeTrace final : public Consumer {
 public:
  TreeTrace(std::shared_ptr<const LineWriter> writer, const TreeStyle& style,
            TreePrinter::Shows shows)
      : writer_(std::move(writer)), printer_(style, std::move(shows)) {}

  void call_into(const Call& call) override {
    const std::lock_guard lock(mutex_);
    printer_.begin(call);
  }
  void step_out(const Call& call) override {
    print([&] { printer_.end(call, !call.raised); });
  }
  void flush() override {
    print([&] { printer_.flush(); });
  }
  void note_exception(const ExceptionEvent& /*exception*/) override { flush(); }
  void note_crash(const Crash& crash) const noexcept override {
    writer_->write_last_words(CrashLine(crash, CrashLine::Style::Trace).text());
  }

 private:
  // The writer may wait for Python's lock, whose holder may be waiting for this one.
  void print(const auto& work) {
    std::unique_lock lock(mutex_);
    work();
    const std::string lines = printer_.take();
    lock.unlock();
    if (!lines.empty()) writer_->write(lines);
  }

  std::shared_ptr<const LineWriter> writer_;
  std::mutex mutex_;
  TreePrinter printer_;
};

}  // namespace simple_trace::tree
