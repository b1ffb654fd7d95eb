#include "session/consumers.h"

#include <set>

#include "analysis/check.h"
#include "analysis/live.h"
#include "base/leaked_singleton.h"
#include "base/line_writer.h"
#include "dump/named_calls.h"
#include "event/rank_list.h"
#include "recording/write/spare_recorders.h"
#include "report/json.h"
#include "report/text_trace.h"
#include "rules/error/errors.h"
#include "rules/memory/memory.h"
#include "rules/nan/nan.h"
#include "rules/ranks/ranks.h"
#include "rules/silent/silent.h"
#include "session/hooks.h"
#include "session/option_syntax.h"

namespace simple_trace {
namespace {

// An output holds every call, with all the details that the options ask for.
Needs needs_of_output(const Options& options) {
  return {.details = Details::of(options),
          .view_stats = true,
          .whole_stats = Details::of(options).stats.any(),
          .kernel_insides = true,
          .exact_stats = true};
}

std::optional<Needs> text_trace_needs(const Settings& options) {
  const bool runs_analysis = !options.dump.empty() || !options.stop.empty() ||
                             std::ranges::any_of(analysis_kinds(), [&](const analysis::Kind* kind) {
                               return mode_of(options, kind->name) != Mode::Off;
                             });
  if (is_recording(options) || options.observed || (runs_analysis && options.output.empty()))
    return std::nullopt;
  Needs needs = needs_of_output(options);
  needs.waits_for_devices = needs.crashes = true;
  return needs;
}

std::shared_ptr<LineWriter> text_writer(Destination& destination, bool prints_to_descriptor) {
  if (const auto console = destination.console())
    return std::make_shared<LineWriter>(*console, prints_to_descriptor);
  if (destination.is_stream()) return std::make_shared<LineWriter>(destination.open_stream());
  const auto output_file = destination.open_file();
  return std::make_shared<LineWriter>(
      std::shared_ptr<OwnFile>(output_file, &output_file->file()),
      [output_file](size_t bytes) { output_file->require_room(bytes); });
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
  const bool is_for_diff = options.hashes || options.rows;
  return needs_of_output(options) |=
         {.details = {.shapes = options.shapes.value_or(true),
                      .stats = {.sketch = is_for_diff, .rows = options.rows},
                      .timing = options.timing.value_or(true),
                      .where = options.where.value_or(true),
                      .training = options.norms || options.rows,
                      .memory = options.memory,
                      .scratch = options.memory},
          .start_times = true,
          .input_stats = true,
          .explanations = true,
          .live_storages = is_for_diff,
          .peaks = true};
}

// What the options leave out.
recording::Manifest manifest_for(const Options& options) {
  recording::Manifest manifest{.keep = options.keep};
  Coverage& coverage = manifest.coverage;
  if (!options.steps.empty()) coverage.skip("steps=" + options.steps + " left out the other steps");
  if (!options.signal.empty()) coverage.skip("signal=" + options.signal + " paused the tracing");
  if (options.this_thread) coverage.skip("this_thread left out the other threads");
  if (!options.rank.empty()) {
    const std::set<int> distinct(options.rank.begin(), options.rank.end());
    const std::vector<int> ranks(distinct.begin(), distinct.end());
    manifest.ranks = encode_ranks(ranks);
    coverage.skip("rank= left out all but " + ranks_text(ranks));
  }
  return manifest;
}

ConsumerForThread open_recording(Opening& opening) {
  if (opening.destination.is_stream())
    throw std::invalid_argument("a recording needs a file, not a pipe or a device");
  const auto output_file = opening.destination.open_file();
  const uint64_t keep = parse_size(opening.options.keep);
  if (keep != 0) opening.bounded_recording = output_file;
  Details details = opening.gathered;
  details.exceptions = true;
  details.intermittent = !opening.options.steps.empty() || !opening.options.signal.empty();
  opening.recording = std::make_shared<recording::BlockFile>(output_file->shared_from_this(), keep);
  opening.recording->add_to_manifest(manifest_for(opening.options));
  return [file = opening.recording, output_file, details,
          ignored = opening.options.ignore](const ThreadId& thread) {
    return recording::borrow_recorder(file, output_file, thread, details, ignored);
  };
}

// Hands one thread's top-level calls, with their live results, to one of the Python package's
// checks.
class PythonObserver final : public Consumer {
 public:
  void call_into(const Call& /*call*/) override { ++open_calls_; }
  void step_out(const Call& call) override {
    if (--open_calls_ == 0)
      dispatch_hooks.load()->observe(call_json_text(call, !call.raised), call.live_results);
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

std::vector<const analysis::Kind*> rules() {
  std::vector<const analysis::Kind*> kinds = analysis_kinds();
  std::erase_if(kinds, [](const analysis::Kind* kind) { return !kind->is_rule; });
  return kinds;
}

constexpr analysis::Kind kCheck{.name = "check",
                                .title = "check",
                                .help =
                                    "Say what went wrong: an error, a hang, mismatched "
                                    "collectives, a NaN or a fault in training",
                                .make = [] { return analysis::make_check(rules()); },
                                .runs_rules = true,
                                .takes_any_recording = true};

// `dump` implies `check`. A rule that is asked for beside `check` runs once, as a part of that.
Mode live_mode(const Settings& options, const analysis::Kind& kind) {
  const Mode of_check =
      std::max(mode_of(options, kCheck.name), options.dump.empty() ? Mode::Off : Mode::Report);
  if (kind.is_rule && of_check != Mode::Off) return Mode::Off;
  if (kind.is_account && is_recording(options)) return Mode::Off;
  Mode mode = kind.runs_rules ? of_check : mode_of(options, kind.name);
  if (!kind.runs_rules || mode == Mode::Off) return mode;
  for (const analysis::Kind* rule : rules()) mode = std::max(mode, mode_of(options, rule->name));
  return mode;
}

ConsumerForThread shared_by_threads(std::unique_ptr<analysis::Analysis> made,
                                    analysis::LiveAnalysis::Delivery delivery,
                                    const Opening& opening) {
  std::shared_ptr<Consumer> live =
      process::leaked_by_children(std::make_unique<analysis::LiveAnalysis>(
          std::move(made), std::move(delivery), opening.bounded_recording));
  return [live = std::move(live)](const ThreadId& /*thread*/) { return live; };
}

std::optional<Needs> named_calls_needs(const Settings& options) {
  const bool stops =
      std::ranges::any_of(options.stop, [](const auto& one) { return one != kStopAtNan; });
  if (options.at.empty() && !stops) return std::nullopt;
  return Needs{.details = {.shapes = true, .where = true},
               .kernel_insides = true,
               .explanations = true,
               .may_stop = stops};
}

ConsumerForThread open_named_calls(Opening& opening) {
  dump::expect_calls("at", opening.options.at);
  dump::expect_calls("stop", opening.options.stop);
  return [&options = opening.options, store = opening.dump_store,
          dumps = opening.dumps](const ThreadId& thread) {
    return std::make_shared<dump::NamedCalls>(thread, options, store, dumps);
  };
}

// `stop=nan` has a search of its own, which awaits no harm and keeps pace with devices.
std::optional<Needs> nan_stop_needs(const Settings& options) {
  if (std::ranges::count(options.stop, kStopAtNan) == 0) return std::nullopt;
  return Needs{.waits_for_devices = true, .may_stop = true} |= analysis::kNanSearch.needs;
}

ConsumerForThread open_nan_stop(Opening& opening) {
  std::unique_ptr<analysis::Analysis> search = analysis::kNanSearch.make();
  search->set_up({.is_live = true,
                  .ignored = analysis::IgnoredLines(opening.options.ignore),
                  .awaits_harm = false});
  return shared_by_threads(std::move(search), {.stops = true}, opening);
}

}  // namespace

std::vector<ConsumerRow>& consumer_table() {
  return leaked_singleton([] {
    return std::vector<ConsumerRow>{
        {"text trace", text_trace_needs, open_text_trace, /*is_filtered=*/true},
        {kRecordingTitle, recording_needs, open_recording},
        {"one-call check", observer_needs, open_observer},
        {"watch for at= and stop=", named_calls_needs, open_named_calls},
        row_for(kCheck),
        row_for(analysis::kNanSearch),
        row_for(analysis::kRanks),
        row_for(analysis::kErrors),
        row_for(analysis::kSilentFaults),
        row_for(analysis::kMemory),
        {"watch for stop=nan", nan_stop_needs, open_nan_stop},
    };
  });
}

ConsumerRow row_for(const analysis::Kind& kind) {
  const auto needs = [&kind](const Settings& options) -> std::optional<Needs> {
    const Mode mode = live_mode(options, kind);
    if (mode == Mode::Off) return std::nullopt;
    // Whether a dump must copy what an op overwrites is decided from the statistics of all of it.
    const bool dumps = !options.dump.empty();
    Needs all{.whole_stats = dumps, .may_raise = mode == Mode::Raise, .dump_store = dumps};
    for (const analysis::Kind* part : kind.runs_rules ? rules() : std::vector{&kind})
      all |= part->needs;
    return all;
  };
  const auto open = [&kind](Opening& opening) -> ConsumerForThread {
    const Settings& options = opening.options;
    const std::shared_ptr<DumpStore> store = kind.runs_rules ? opening.dump_store : nullptr;
    std::unique_ptr<analysis::Analysis> made = kind.make();
    made->set_up({.is_live = true,
                  .ignored = analysis::IgnoredLines(options.ignore),
                  .awaits_harm = !options.nan.ends_with("any"),
                  .dump_store = store});
    const bool is_child = !opening.is_in_enabling_process;
    analysis::LiveAnalysis::Delivery delivery{
        .raises = live_mode(options, kind) == Mode::Raise,
        .collects = !options.spool.empty() && !is_child,
        .spool = is_child ? options.spool : "",
        .reports_crashes = kind.runs_rules,
        .is_one_of_many = options.this_thread && options.spool.empty(),
        .dumps = opening.dumps,
        .dump_store = store};
    return shared_by_threads(std::move(made), std::move(delivery), opening);
  };
  return {.title = kind.title, .needs = needs, .open = open, .analysis = &kind};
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
