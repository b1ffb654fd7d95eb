#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <ostream>
#include <utility>

#include "event/call.h"
#include "report/json.h"
#include "report/value_text.h"

namespace simple_trace {

// Writes calls as a timeline in the JSON format that Perfetto and chrome://tracing open.
class PerfettoWriter {
 public:
  // Times count from `base_ns`, or else from the first call.
  explicit PerfettoWriter(std::ostream& out, std::optional<int64_t> base_ns = {})
      : out_(out), base_ns_(base_ns) {
    out_ << R"({"displayTimeUnit":"ns","traceEvents":[)";
  }

  void add(const WholeCall& whole) {
    using Object = nlohmann::ordered_json;
    const Call& call = whole.call;
    const ThreadId& thread = call.thread;
    out_ << (std::exchange(is_empty_, false) ? "\n" : ",\n");
    // Microseconds since the epoch would leave a double no digits for the nanoseconds.
    if (!base_ns_) base_ns_ = call.time_ns;
    const int64_t track = track_of(thread);

    Object details = {
        {"index", call.index}, {"kernel", call.op->kernel.text()}, {"returned", whole.returned}};
    const auto add_text = [&](const char* key, const std::string& text) {
      if (!text.empty()) details[key] = text;
    };
    add_text("module", std::string(call.where.site->module.text()));
    add_text("where", where_text(call.where));
    add_text("inputs", values_text(call.arguments));
    add_text("outputs", values_text(call.results));
    if (call.raised) details["error"] = call.message();
    const int64_t duration_ns =
        call.duration_ns != kUntimed ? call.duration_ns : whole.end_ns - call.time_ns;
    out_ << json_text({{"name", call.op->name.text()},
                       {"cat", call.where.known() ? call.where.phase_name() : "op"},
                       {"ph", "X"},
                       {"pid", track},
                       {"tid", track - thread.pid + thread.tid},
                       {"ts", static_cast<double>(call.time_ns - *base_ns_) / 1e3},
                       {"dur", static_cast<double>(duration_ns) / 1e3},
                       {"args", std::move(details)}});
  }

  void finish() { out_ << "\n],\"baseTimeNanoseconds\":" << base_ns_.value_or(0) << "}\n"; }

 private:
  // A number for each process, since pids repeat across hosts.
  int64_t track_of(const ThreadId& thread) {
    constexpr int64_t kMostPids = 1 << 22;
    const auto [at, is_new] = tracks_.try_emplace({thread.pid, thread.rank}, thread.pid);
    if (!is_new) return at->second;
    const int64_t with_this_pid = std::distance(tracks_.lower_bound({thread.pid, INT32_MIN}),
                                                tracks_.upper_bound({thread.pid, INT32_MAX}));
    at->second += kMostPids * (with_this_pid - 1);
    if (thread.rank != process::kNoRank) {
      const nlohmann::ordered_json name = {{"name", "rank " + std::to_string(thread.rank)}};
      out_ << json_text(
                  {{"name", "process_name"}, {"ph", "M"}, {"pid", at->second}, {"args", name}})
           << ",\n";
    }
    return at->second;
  }

  std::ostream& out_;
  std::optional<int64_t> base_ns_;
  bool is_empty_ = true;
  std::map<std::pair<int32_t, int32_t>, int64_t> tracks_;  // by pid and rank
};

}  // namespace simple_trace
