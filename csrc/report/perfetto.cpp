#include "report/perfetto.h"

#include <utility>

#include "report/value_text.h"

namespace simple_trace {
namespace {

double microseconds(int64_t nanoseconds) {
  return static_cast<double>(nanoseconds) / 1e3;
}

Json details_of(const WholeCall& whole) {
  const Call& call = whole.call;
  Json details = {
      {"index", call.index}, {"kernel", call.op->kernel.text()}, {"returned", whole.returned}};
  const auto add_text = [&](const char* key, const std::string& text) {
    if (!text.empty()) details[key] = text;
  };
  add_text("module", std::string(call.where.site->module.text()));
  add_text("where", where_text(call.where));
  add_text("inputs", values_text(call.arguments));
  add_text("outputs", values_text(call.results));
  if (call.raised) details["error"] = call.message();
  return details;
}

}  // namespace

PerfettoWriter::PerfettoWriter(std::ostream& out, int64_t base_ns) : out_(out), base_ns_(base_ns) {
  out_ << R"({"displayTimeUnit":"ns","traceEvents":[)";
}

void PerfettoWriter::add_counter(const ThreadId& thread, const std::string& name, int64_t time_ns,
                                 const std::string& series, double value) {
  write_at({{"name", name}, {"ph", "C"}, {"args", {{series, value}}}}, thread, time_ns);
}

void PerfettoWriter::add_finding(const Finding& finding) {
  marks_.emplace(finding.calls.empty() ? CallId{} : CallId::of(finding.calls.front().call),
                 Json{{"name", std::string(finding.rule) + ": " + finding.message},
                      {"cat", "finding"},
                      {"ph", "i"},
                      {"s", finding.calls.empty() ? "g" : "p"},
                      {"args", {{"certain", finding.certain}, {"report", finding_text(finding)}}}});
}

void PerfettoWriter::add(const WholeCall& whole) {
  const Call& call = whole.call;
  const int64_t duration_ns =
      call.duration_ns != kUntimed ? call.duration_ns : whole.end_ns - call.time_ns;
  end_ns_ = std::max(end_ns_, call.time_ns + duration_ns);
  if (call.depth == 0) {
    Thread& thread = threads_[call.thread];
    find_headings(call.where, headings_);
    const auto first_new =
        std::ranges::mismatch(headings_, thread.open, {}, {}, &Span::heading).in1;
    close_spans(call.thread, thread, first_new - headings_.begin());
    for (const Heading& heading : std::span(first_new, headings_.end()))
      thread.open.push_back({heading, call.time_ns});
    thread.end_ns = call.time_ns + duration_ns;
  }
  write_at({{"name", call.op->name.text()},
            {"cat", call.where.known() ? call.where.phase_name() : "op"},
            {"ph", "X"},
            {"dur", microseconds(duration_ns)},
            {"args", details_of(whole)}},
           call.thread, call.time_ns);
  while (auto mark = marks_.extract(CallId::of(call)))
    write_at(std::move(mark.mapped()), call.thread, call.time_ns);
}

void PerfettoWriter::close_spans(const ThreadId& id, Thread& thread, size_t kept) {
  constexpr std::string_view kCategories[] = {"step", "phase", "label", "module"};
  // Spans of the same length nest in the order in which they are written.
  for (const auto& [heading, start_ns] : std::span(thread.open).subspan(kept)) {
    write_at({{"name", heading.title()},
              {"cat", kCategories[static_cast<size_t>(heading.kind)]},
              {"ph", "X"},
              {"dur", microseconds(thread.end_ns + 1 - start_ns)}},
             id, start_ns);
  }
  thread.open.erase(thread.open.begin() + static_cast<ptrdiff_t>(kept), thread.open.end());
}

void PerfettoWriter::finish() {
  for (auto& [id, thread] : threads_) close_spans(id, thread, 0);
  // These are about no op, as an exception in Python is.
  for (auto& [id, mark] : marks_) write_at(std::move(mark), id.thread, end_ns_);
  out_ << "\n],\"baseTimeNanoseconds\":" << base_ns_ << "}\n";
}

void PerfettoWriter::write_at(Json event, const ThreadId& thread, int64_t time_ns) {
  const int64_t track = track_of(thread);
  event["pid"] = track;
  event["tid"] = track - thread.pid + thread.tid;
  event["ts"] = microseconds(time_ns - base_ns_);
  write(event);
}

void PerfettoWriter::write(const Json& event) {
  out_ << (std::exchange(is_empty_, false) ? "\n" : ",\n") << json_text(event);
}

// A number for each process, since pids repeat across hosts.
int64_t PerfettoWriter::track_of(const ThreadId& thread) {
  constexpr int64_t kMostPids = 1 << 22;
  const auto [at, is_new] = tracks_.try_emplace({thread.pid, thread.rank}, thread.pid);
  if (!is_new) return at->second;
  const int64_t with_this_pid = std::distance(tracks_.lower_bound({thread.pid, INT32_MIN}),
                                              tracks_.upper_bound({thread.pid, INT32_MAX}));
  at->second += kMostPids * (with_this_pid - 1);
  if (thread.rank != process::kNoRank) {
    const Json name = {{"name", "rank " + std::to_string(thread.rank)}};
    write({{"name", "process_name"}, {"ph", "M"}, {"pid", at->second}, {"args", name}});
  }
  return at->second;
}

}  // namespace simple_trace
