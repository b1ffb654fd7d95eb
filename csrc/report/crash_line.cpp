#include "report/crash_line.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <csignal>

#include "base/escaping.h"
#include "report/report.h"

namespace simple_trace {

std::string_view signal_name(int signal) {
  switch (signal) {
    case SIGSEGV: return "a segmentation fault (SIGSEGV)";
    case SIGABRT: return "an abort (SIGABRT)";
    case SIGBUS: return "a bus error (SIGBUS)";
    case SIGFPE: return "an arithmetic fault (SIGFPE)";
    case SIGILL: return "an illegal instruction (SIGILL)";
    default: return "a signal";
  }
}

CrashLine::CrashLine(const Crash& crash, Style style) {
  const auto add = [this](std::string_view format, const auto&... parts) {
    const size_t room = letters_.size() - 1 - size_;
    size_ += std::min(
        room, fmt::format_to_n(letters_.data() + size_, room, fmt::runtime(format), parts...).size);
  };
  const Call& call = crash.innermost;
  const bool may_be_hang =
      crash.signal == SIGABRT && !crash.is_on_its_thread && call.thread.rank != process::kNoRank;
  if (style != Style::Trace) add("simple-trace: ");
  if (call.thread.rank != process::kNoRank) add("[rank {}] ", call.thread.rank);
  if (style == Style::Trace) add("[{}.{}] ", call.thread.pid, call.thread.tid);
  const std::string_view thread = style == Style::Trace ? "" : call.thread.name.text();
  add("The process {} {} {} {} -> {} (#{}{})",
      crash.is_fatal && !may_be_hang ? "crashed with" : "got", signal_name(crash.signal),
      crash.is_on_its_thread ? "in" : "on another thread, during", call.op->name.text(),
      call.op->kernel.text(), thread, call.index);
  if (&crash.outermost != &call)
    add(", called through {} (#{}{})", crash.outermost.op->name.text(), thread,
        crash.outermost.index);
  const Site& site = *call.where.site;
  if (call.where.has_step()) add(", in step {}", call.where.step);
  if (!site.module.empty()) add(", in {}", site.module.text());
  if (const auto label = label_text(call.where); !label.empty()) add(" [{}]", label);
  if (!site.file.empty()) add(", at {}", site.file.text());
  if (site.line != 0) add(":{}", site.line);
  if (may_be_hang) {
    add("; if that was a watchdog's timeout, the job hung: record every rank and check the folder");
  } else if (style == Style::MessageWithDump) {
    add("; to save its arguments, run again with at={}{}", thread, call.index);
  }
  blank_out_controls({letters_.data(), size_});
  letters_[size_++] = '\n';
}

}  // namespace simple_trace
