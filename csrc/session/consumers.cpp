#include "session/consumers.h"

#include "analysis/errors/errors.h"
#include "analysis/live.h"
#include "analysis/nan/nan.h"
#include "base/lasting.h"
#include "base/line_writer.h"
#include "format/json.h"
#include "format/text_trace.h"
#include "recording/write/recorder.h"
#include "session/hooks.h"
#include "session/option_syntax.h"

namespace simple_trace {
namespace {

// An output holds every call, with all the details that the options ask for.
Needs needs_of_output(const Options& options) {
  return {.details = Details::of(options),
          .view_figures = true,
          .kernel_insides = true,
          .exact_figures = true};
}

std::optional<Needs> text_trace_needs(const Settings& options) {
  const bool runs_analysis = std::ranges::any_of(analysis_kinds(), [&](const analysis::Kind* kind) {
    return mode_of(options, kind->name) != Mode::Off;
  });
  if (is_recording(options) || options.observed || (runs_analysis && options.output.empty()))
    return std::nullopt;
  Needs needs = needs_of_output(options);
  needs.waits_for_devices = true;
  return needs;
}

std::shared_ptr<LineWriter> text_writer(Destination& destination, bool prints_to_descriptor) {
  if (const auto console = destination.console())
    return std::make_shared<LineWriter>(*console, prints_to_descriptor);
  if (destination.is_stream()) return std::make_shared<LineWriter>(destination.open_stream());
  const auto claim = destination.open_file();
  return std::make_shared<LineWriter>(std::shared_ptr<OwnFile>(claim, &claim->file()));
}

ConsumerForThread open_text_trace(Opening& opening) {
  const auto writer = text_writer(opening.destination, opening.prints_to_descriptor);
  const TextStyle style{.details = opening.gathered,
                        .ipex = opening.options.format == "ipex",
                        .colour = writer->wants_colour()};
  return [writer, style](const ThreadId& /*thread*/) {
    return std::make_shared<TextTrace>(writer, style);
  };
}

std::optional<Needs> recording_needs(const Settings& options) {
  if (!is_recording(options)) return std::nullopt;
  return needs_of_output(options) |= {.details = {.shapes = options.shapes.value_or(true),
                                                  .figures = {.sketch = options.hashes},
                                                  .timing = options.timing.value_or(true),
                                                  .where = options.where.value_or(true)},
                                      .start_times = true,
                                      .input_figures = true};
}

ConsumerForThread open_recording(Opening& opening) {
  if (opening.destination.is_stream())
    throw std::invalid_argument("a recording needs a file, not a pipe or a device");
  const auto claim = opening.destination.open_file();
  const uint64_t keep = parse_size(opening.options.keep);
  if (keep != 0) opening.bounded_recording = claim;
  return [file = std::make_shared<recording::BlockFile>(claim, keep),
          details = opening.gathered](const ThreadId& thread) {
    return std::make_shared<recording::Recorder>(file, thread, details);
  };
}

// Hands one thread's top-level calls, with their live results, to one of the Python package's
// checks.
class PythonObserver final : public Consumer {
 public:
  void call_into(const Call& /*call*/) override { ++open_calls_; }
  void step_out(const Call& call) override {
    if (--open_calls_ == 0)
      capture.load()->observe(call_json_text(call, !call.raised), call.live_results);
  }

 private:
  size_t open_calls_ = 0;
};

std::optional<Needs> observer_needs(const Settings& options) {
  if (!options.observed) return std::nullopt;
  return Needs{
      .details = {.shapes = true, .where = true}, .kernel_insides = true, .live_results = true};
}

ConsumerForThread open_observer(Opening& /*opening*/) {
  return [](const ThreadId& /*thread*/) { return std::make_shared<PythonObserver>(); };
}

}  // namespace

std::vector<ConsumerRow>& consumer_table() {
  return lasting([] {
    return std::vector<ConsumerRow>{
        {text_trace_needs, open_text_trace, /*is_filtered=*/true},
        {recording_needs, open_recording},
        {observer_needs, open_observer},
        row_for(analysis::kErrors),
        row_for(analysis::kNanSearch),
    };
  });
}

ConsumerRow row_for(const analysis::Kind& kind) {
  const auto needs = [&kind](const Settings& options) -> std::optional<Needs> {
    const Mode mode = mode_of(options, kind.name);
    if (mode == Mode::Off) return std::nullopt;
    return Needs{.may_raise = mode == Mode::Raise} |= kind.needs;
  };
  const auto open = [&kind](Opening& opening) -> ConsumerForThread {
    const bool raises = mode_of(opening.options, kind.name) == Mode::Raise;
    // A forked child leaks its parent's analysis, which another thread may have been changing.
    std::shared_ptr<Consumer> live(
        new analysis::LiveAnalysis(kind.make(), raises, opening.bounded_recording),
        [forks = process::forks.load()](const Consumer* done) {
          if (forks == process::forks) delete done;
        });
    return [live = std::move(live)](const ThreadId& /*thread*/) { return live; };
  };
  return {.needs = needs, .open = open, .analysis = &kind};
}

std::vector<const analysis::Kind*> analysis_kinds() {
  std::vector<const analysis::Kind*> kinds;
  for (const ConsumerRow& row : consumer_table()) {
    if (row.analysis != nullptr) kinds.push_back(row.analysis);
  }
  return kinds;
}

Needs needs_of(const Settings& options) {
  Needs all{.details = {.sync = options.sync}};
  for (const ConsumerRow& row : consumer_table()) all |= row.needs(options).value_or(Needs{});
  return all;
}

}  // namespace simple_trace
