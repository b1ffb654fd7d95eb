#include "session/consumers.h"

#include <set>

#include "base/line_writer.h"
#include "check/live_checker.h"
#include "diff/rows/compare_rows.h"
#include "dump/named_calls.h"
#include "event/rank_list.h"
#include "recording/write/spare_recorders.h"
#include "report/json.h"
#include "report/text_trace.h"
#include "rules/registry.h"
#include "session/hooks.h"
#include "session/option_syntax.h"
#include "tree/tree_trace.h"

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
  const bool runs_analysis = !options.dump.empty() || !options.stop.empty() || options.memory ||
                             Mode(options.check).is_on || Mode(options.nan).is_on;
  if (is_recording(options) || options.observed || is_tree(options) ||
      (runs_analysis && options.output.empty()))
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

std::optional<Needs> tree_needs(const Settings& options) {
  if (!is_tree(options)) return std::nullopt;
  return needs_of_output(options) |= {.details = {.shapes = true, .where = true},
                                      .input_stats = true,
                                      .waits_for_devices = true,
                                      .explanations = true,
                                      .crashes = true};
}

// It filters for itself, because the calls that it hides still make tensors.
ConsumerForThread open_tree(Opening& opening) {
  const auto writer = text_writer(opening.destination, opening.prints_to_descriptor);
  const Details asked = Details::of(opening.options);
  const tree::TreeStyle style{.stats = asked.stats,
                              .timing = asked.timing,
                              .colour = writer->wants_colour(),
                              .is_live = true};
  std::shared_ptr<Consumer> shared = process::leaked_by_children(std::make_unique<tree::TreeTrace>(
      writer, style, std::bind_front(&Filter::shows, Filter(opening.globs))));
  return [shared = std::move(shared)](const ThreadId& /*thread*/) { return shared; };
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
          .peaks = true,
          .wants_rows_of = diff::compares_rows_of,
          .wants_name_of = rules::kNanSearch.rules.front()->needs.wants_name_of};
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

// `dump` implies `check`, which includes `nan`.
bool runs_check(const Settings& options) {
  return Mode(options.check).is_on || !options.dump.empty();
}

bool raises(const Settings& options) {
  return Mode(options.check).raises || Mode(options.nan).raises;
}

Needs needs_of_rules(const rules::Analysis& analysis, Needs all) {
  for (const rules::RuleInfo* rule : analysis.rules) all |= rule->needs;
  return all;
}

std::optional<Needs> check_needs(const Settings& options) {
  if (!runs_check(options)) return std::nullopt;
  // Whether a dump must copy what an op overwrites is decided from the statistics of all of it.
  const bool dumps = !options.dump.empty();
  return needs_of_rules(rules::kCheck,
                        {.whole_stats = dumps, .may_raise = raises(options), .dump_store = dumps});
}

std::optional<Needs> nan_needs(const Settings& options) {
  if (!Mode(options.nan).is_on || runs_check(options)) return std::nullopt;
  return needs_of_rules(rules::kNanSearch, {.may_raise = raises(options)});
}

// A program that is being recorded leaves the report to the command.
std::optional<Needs> memory_needs(const Settings& options) {
  if (!options.memory || is_recording(options)) return std::nullopt;
  return needs_of_rules(rules::kMemoryReport, {});
}

// `stop=nan` has a search of its own, which keeps pace with devices.
std::optional<Needs> nan_stop_needs(const Settings& options) {
  if (std::ranges::count(options.stop, kStopAtNan) == 0) return std::nullopt;
  return needs_of_rules(rules::kNanSearch, {.waits_for_devices = true, .may_stop = true});
}

ConsumerForThread open_checker(const rules::Analysis& analysis,
                               rules::LiveChecker::Delivery delivery, const Opening& opening) {
  rules::Setup setup{
      .ignored = opening.ignored,
      .is_live = true,
      .raises = delivery.raises,
      .reports_every_nan = delivery.stops || Mode(opening.options.nan).reports_every_nan};
  std::shared_ptr<Consumer> live = process::leaked_by_children(std::make_unique<rules::LiveChecker>(
      analysis, std::move(setup), std::move(delivery), opening.bounded_recording));
  return [live = std::move(live)](const ThreadId& /*thread*/) { return live; };
}

template <const rules::Analysis& TheAnalysis>
ConsumerForThread open_rules(Opening& opening) {
  const Settings& options = opening.options;
  const bool is_check = &TheAnalysis == &rules::kCheck;
  const bool is_child = !opening.is_in_enabling_process;
  return open_checker(TheAnalysis,
                      {.raises = raises(options),
                       .collects = !options.spool.empty() && !is_child,
                       .spool = is_child ? options.spool : "",
                       .reports_crashes = is_check,
                       .is_one_of_many = options.this_thread && options.spool.empty(),
                       .dumps = opening.dumps,
                       .dump_store = is_check ? opening.dump_store : nullptr},
                      opening);
}

ConsumerForThread open_nan_stop(Opening& opening) {
  return open_checker(rules::kNanSearch, {.stops = true}, opening);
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

constexpr ConsumerRow kConsumers[] = {
    {"text trace", text_trace_needs, open_text_trace, /*is_filtered=*/true},
    {"tree", tree_needs, open_tree},
    {kRecordingTitle, recording_needs, open_recording},
    {"one-call check", observer_needs, open_observer},
    {"watch for at= and stop=", named_calls_needs, open_named_calls},
    {"check", check_needs, open_rules<rules::kCheck>, false, /*runs_rules=*/true},
    {"search for NaN", nan_needs, open_rules<rules::kNanSearch>, false, /*runs_rules=*/true},
    {"report on memory", memory_needs, open_rules<rules::kMemoryReport>, false,
     /*runs_rules=*/true},
    {"watch for stop=nan", nan_stop_needs, open_nan_stop},
};

}  // namespace

std::span<const ConsumerRow> consumer_table() {
  return kConsumers;
}

Needs needs_of(const Settings& options) {
  Needs all{.details = {.sync = options.sync}};
  for (const ConsumerRow& row : consumer_table()) all |= row.needs(options).value_or(Needs{});
  return all;
}

}  // namespace simple_trace
