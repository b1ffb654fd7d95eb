#include "diff/compare.h"

#include <spdlog/fmt/fmt.h>

#include "diff/rows/compare_rows.h"
#include "report/report.h"

namespace simple_trace::diff {
namespace {

// The sketches of equal values differ by less, whatever their strides and devices.
constexpr double kRoundingOfSketches = 1e-5;

Evidence evidence_in(const Details& details) {
  if (details.stats.hash) return Evidence::Hashes;
  if (details.stats.summary) return Evidence::Summaries;
  return details.shapes ? Evidence::Structure : Evidence::Ops;
}

void note_evidence(const CompareOptions& options, Comparison& comparison) {
  constexpr std::string_view kRemedy =
      "record both with SIMPLE_TRACE=norms,hashes,output=run.trace";
  if (comparison.evidence == Evidence::Hashes) return;
  if (comparison.evidence == Evidence::Sketches) {
    comparison.coverage.skip(
        "an older release made one recording, whose hashes are of another kind, so values are "
        "compared by their statistics: to compare every bit, record both with one release");
    return;
  }
  if (options.rtol > 0) throw recording::Refusal(fmt::format("--rtol needs hashes: {}", kRemedy));
  comparison.coverage.skip(
      fmt::format("{}: {}",
                  comparison.evidence == Evidence::Summaries
                      ? "without hashes, values are compared only by their extremes"
                      : "without values, the runs are compared only by structure",
                  kRemedy));
}

// Such a finding says only where the runs were seen to differ, so other weights explain more.
bool names_no_cause(const Difference& difference) {
  using enum Difference::Kind;
  const DiffKind kind = difference.kind;
  const Site* site = difference.pair.site;
  const bool may_be_loaded = kind == Data && site->file != site->caller_file;
  return may_be_loaded || kind == OtherOp || kind == OtherTensor || kind == Amplified ||
         kind == Unknown || kind == Rows || kind == Totals || kind == FinalResult;
}

// Pairs of calls say more about the cause, so their finding is kept unless rows name other work.
Comparison merged(Comparison by_rows, Comparison in_order) {
  const std::optional<Difference>& paired = in_order.first;
  const bool is_between_equals =
      paired && !paired->other_size && paired->kind != DiffKind::Unrelated;
  if (by_rows.first && is_between_equals &&
      (by_rows.first->work == paired->work || by_rows.first->kind == DiffKind::FinalResult))
    by_rows.first = paired;
  // Rows have proved nothing either.
  if (!by_rows.first && by_rows.pairs == 0 && !by_rows.doubt.empty() && paired) {
    in_order.notes.emplace_back(
        "the runs have different shapes, and no rows that could be compared");
    return in_order;
  }
  by_rows.other_weights = in_order.other_weights;
  by_rows.notes.emplace_back("the runs have different shapes, so they were compared by their rows");
  return by_rows;
}

}  // namespace

bool needs_larger_tolerance(const CompareOptions& options, const Comparison& comparison) {
  return !options.rtol && comparison.evidence >= Evidence::Sketches &&
         comparison.rounding_of_types.rtol > comparison.tolerance.rtol;
}

Comparison compare(recording::Reader& a, recording::Reader& b, const CompareOptions& options) {
  Comparison comparison;
  Rounding chosen = options.chosen;
  const auto tolerance = [&] {
    return options.rtol ? Tolerance{*options.rtol} : chosen.tolerance();
  };
  comparison.tolerance = tolerance();
  compare_collectives(a.path(), b.path(), comparison);
  const bool has_nothing_left = comparison.coverage.incomplete() && !(a.start_ns() && b.start_ns());
  if (comparison.first || has_nothing_left) return comparison;
  comparison.evidence = std::min(evidence_in(a.details()), evidence_in(b.details()));
  if (comparison.evidence == Evidence::Hashes && a.hash_kind() != b.hash_kind()) {
    comparison.evidence = Evidence::Sketches;
    comparison.tolerance.rtol = std::max(comparison.tolerance.rtol, kRoundingOfSketches);
  }
  note_evidence(options, comparison);
  ShapeCounts shape_counts;
  compare_in_order(a, b, options, shape_counts, comparison);
  if (needs_larger_tolerance(options, comparison)) return comparison;
  shape_counts.finish();

  const std::optional<Difference>& first = comparison.first;
  // Equivalent code may have other shapes too, but then the runs meet again.
  const bool agree = !first && comparison.doubt.empty() && comparison.final_results_differ == false;
  const bool has_other_shapes =
      !agree && (shape_counts.finds_other_shapes() || (first && first->other_size));
  if (has_other_shapes && a.details().stats.rows && b.details().stats.rows && !a.trimmed() &&
      !b.trimmed()) {
    if (!options.rtol && comparison.rounding_of_shapes.rtol > chosen.rtol)
      chosen = comparison.rounding_of_shapes;
    comparison = merged(compare_rows({a.path(), b.path()}, shape_counts, tolerance(), options),
                        std::move(comparison));
  } else if (has_other_shapes) {
    comparison.notes.emplace_back(
        "the runs have different shapes. If they are meant to compute the same values in other "
        "groupings, as with a cache, padding or micro-batches, record both with "
        "SIMPLE_TRACE=rows,output=run.trace, and without keep");
    if (comparison.only_a + comparison.only_b > 0 && shape_counts.finds_other_shapes())
      comparison.cast_doubt(
          "much of the work has other shapes in the two runs: record both with rows");
  }
  if (comparison.first && comparison.other_weights && names_no_cause(*comparison.first))
    comparison.first = comparison.other_weights;
  if (chosen.rtol > 0) {
    comparison.notes.push_back(
        fmt::format("{}, so the tolerance is {}, and {} for gradients; --rtol sets another",
                    chosen.reason, chosen.rtol, chosen.rtol * tolerance().factor_for_gradients));
  }
  for (const recording::Reader* reader : {&a, &b}) {
    comparison.coverage.add(reader->coverage());
    add_gaps(reader->gaps(), comparison.coverage);
  }
  if (has_other_shapes && shape_counts.was_full)
    comparison.coverage.lose(table_was_full(ShapeCounts::kMostEntries, "shapes of results"));
  if (comparison.not_compared[static_cast<size_t>(Omission::TooManyRows)] > 0)
    comparison.coverage.skip("some ops have too many rows to be compared");
  if (comparison.evidence >= Evidence::Sketches && !comparison.by_rows &&
      !comparison.has_compared_values)
    comparison.cast_doubt("no op has values that could be compared: trace more of the program");
  return comparison;
}

}  // namespace simple_trace::diff
