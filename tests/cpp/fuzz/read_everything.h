#pragma once

#include <sstream>

#include "analysis/run_summary.h"
#include "recording/calls_in_order.h"
#include "sinks/call_json.h"
#include "sinks/call_report.h"
#include "sinks/perfetto.h"
#include "sinks/text_format.h"

// Passes a file through every consumer of recordings. Returns how many events it held.
inline size_t read_everything(const std::filesystem::path& path) {
  using namespace simple_trace;
  size_t events = 0;
  try {
    recording::Reader reader(path);
    analysis::RunSummary summary(analysis::RunSummary::By::Module);
    for (; const recording::ReadEvent* event = reader.next(); ++events) {
      const TextStyle style{{true, {true, true}, true, true}};
      std::string text = input_fields(*event->call);
      append_call_line(text, *event->call, style);
      append_step_out_line(text, *event->call, style);
      summary.add(*event);
    }
    (void)summary.rows();

    recording::Reader again(path);
    recording::CallsInOrder calls(again);
    std::ostringstream out;
    PerfettoWriter timeline(out);
    while (const auto whole = calls.next()) {
      call_json_text(whole->call, whole->returned);
      timeline.add(*whole);
    }
  } catch (const recording::Refusal&) {
    return 0;
  }
  return events;
}
