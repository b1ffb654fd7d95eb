#include "report/text_trace.h"

#include <spdlog/logger.h>

#include <algorithm>

#include "report/crash_line.h"
#include "report/value_text.h"

namespace simple_trace {
namespace {

constexpr size_t kIpexIdWidth = 13;
constexpr std::string_view kCyan = "\033[36m";
constexpr std::string_view kRed = "\033[31m";
constexpr std::string_view kYellow = "\033[33m";

void append_coloured(std::string& out, std::string_view text, std::string_view colour,
                     const TextStyle& style) {
  if (style.colour) out += colour;
  append_escaped(out, text);
  if (style.colour) out += "\033[0m";
}

void append_head(std::string& out, const Call& call, std::string_view verb,
                 const TextStyle& style) {
  if (call.thread.rank != process::kNoRank) {
    out.append("[rank ").append(std::to_string(call.thread.rank)).append("] ");
  }
  out += '[';
  const size_t id_start = out.size();
  out.append(std::to_string(call.thread.pid)).append(".").append(std::to_string(call.thread.tid));
  if (style.ipex) {
    out.insert(id_start, kIpexIdWidth - std::min(kIpexIdWidth, out.size() - id_start), ' ');
  }
  out += ']';
  out.append((style.ipex ? 2 : 1) + 2 * size_t{call.depth}, ' ');
  out += verb;
  append_coloured(out, call.op->name.text(), kCyan, style);
  out += " -> ";
  append_escaped(out, call.op->kernel.text());
  out.append(" (#").append(std::to_string(call.index)).append(")");
}

}  // namespace

void append_call_line(std::string& out, const Call& call, const TextStyle& style) {
  append_head(out, call, style.ipex ? "Call  into  OP: " : "Call into OP: ", style);
  if ((style.details.shapes || call.op->is(Op::kNote)) && !call.arguments.empty()) {
    out += " | ";
    append_values(out, call.arguments, {});
  }
  if (style.details.where && call.where.known()) {
    out += " | ";
    append_where(out, call.where);
  }
}

void append_step_out_line(std::string& out, const Call& call, const TextStyle& style) {
  append_head(out, call, "Step out of OP: ", style);
  if (style.details.shapes && !call.results.empty()) {
    out += " | ";
    append_values(out, call.results, style.details.stats);
  }
  if (call.fell_back_to_cpu) {
    out += " | ";
    append_coloured(out, "fell back to CPU", kYellow, style);
  }
  if (style.details.timing && call.duration_ns != kUntimed) {
    out += " | ";
    out += duration_text(call.duration_ns);
  }
  if (call.raised) {
    out += " | ";
    append_coloured(out, "raised: ", kRed, style);
    append_escaped(out, call.message());
  }
}

TextTrace::TextTrace(std::shared_ptr<const LineWriter> writer, const TextStyle& style)
    : writer_(std::move(writer)), logger_(make_line_logger(writer_, "%v")), style_(style) {}

void TextTrace::call_into(const Call& call) {
  append_call_line(line_, call, style_);
  write_line();
}

void TextTrace::step_out(const Call& call) {
  append_step_out_line(line_, call, style_);
  write_line();
}

void TextTrace::note_crash(const Crash& crash) const noexcept {
  writer_->write_last_words(CrashLine(crash, CrashLine::Style::Trace).text());
}

void TextTrace::write_line() {
  logger_->log(spdlog::level::info, spdlog::string_view_t(line_));
  line_.clear();
}

}  // namespace simple_trace
