#include "rules/nan/responses.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ranges>

#include "event/source_lines.h"

namespace simple_trace::rules::nan {
namespace {

// isnan() and the like, ops that leave NaN out, `x != x` and `x == inf`.
bool is_test(const Call& call) {
  if (call.op->has(Fact::TestsFiniteness, Fact::SkipsNan)) return true;
  if (!call.op->has(Fact::TestsEquality) || call.arguments.size() != 2) return false;
  const TensorInfo& first = call.arguments[0].tensor;
  const Value& other = call.arguments[1];
  return other.kind == Value::Kind::Float
             ? std::isinf(other.real)
             : first.storage == other.tensor.storage && first.offset == other.tensor.offset;
}

// Whether the line has a test whose argument begins with that text.
bool tests_in_line(std::string_view line, std::string_view argument) {
  if (line.starts_with("assert")) return false;  // that has no other path
  return std::ranges::any_of(std::array{"isnan(", "isinf(", "isfinite("}, [&](const char* test) {
    const size_t start = line.find(test + std::string(argument));
    return start != std::string_view::npos && !line.substr(start + strlen(test)).starts_with(')');
  });
}

// An op with finite results has masked or sliced off the values of its inputs, or has taken an
// exact Inf as a limit, as exp(-inf) does.
void note_drops(const Call& call, const TaintTracker& tracker) {
  const TensorInfo* result = model::tensor_in(call.results, 0);
  if (result == nullptr || !result->stats.summary || !result->stats.summary->all_finite() ||
      call.op->is(Op::kView | Op::kDelegates) || call.op->has(Fact::IgnoresValues) ||
      !model::is_floating_point(*result))
    return;
  for (const Value& argument : call.arguments) {
    if (!model::is_input_with_storage(call, argument)) continue;
    const bool selects =
        call.op->has(Fact::Selects, Fact::Gathers) || !argument.tensor.fills_storage;
    for (const Taint& taint : tracker.taints_of_storage(argument.tensor)) {
      for_each_share(taint, [&](const Taint& share) {
        share->origin->was_dropped |= selects || share->origin->is_exact;
      });
    }
  }
}

void note_gradients(const Call& call, const TaintTracker& tracker) {
  for (const Value& argument : call.arguments) {
    if (argument.tensor.role.text() != kGradientRole) continue;
    for (const Taint& taint : tracker.taints_of(argument.tensor))
      for_each_share(taint, [](const Taint& share) { share->origin->was_in_gradient = true; });
  }
}

}  // namespace

void Responses::add(const Call& call, const TaintTracker& tracker) {
  if (model::is_backward(call) || call.where.label.text() == kPrintingLabel) return;
  if (tracker.has_unintended_origin()) {
    note_drops(call, tracker);
    note_gradients(call, tracker);
  }
  const auto* first = std::ranges::find_if(call.arguments, model::has_storage);
  if (first == call.arguments.end()) return;
  const TensorInfo& input = first->tensor;
  const TensorInfo* result = model::tensor_in(call.results, 0);
  is_after_backward_ &= std::exchange(step_, call.where.step) == call.where.step &&
                        (result == nullptr || !result->in_graph || call.where.site->module.empty());

  if (model::hands_values_to_program(call)) {
    last_read_ = {input.storage, call.where.site};
    const bool matters =
        is_after_backward_ || (input.stats.summary && !input.stats.summary->all_finite());
    if (matters && is_tested_in_source(*call.where.site))
      note_test(tracker.taints_of(input), tracker);
  } else if (call.depth == 0 && is_test(call)) {
    tests_after_reading_ |= input.storage == last_read_.first;
    TaintTracker::Taints found = tracker.taints_of(input);
    if (call.op->has(Fact::TestsOnlyForInf)) found[kNan] = nullptr;
    note_test(found, tracker);
  } else if (call.op->has(Fact::StartsBackward)) {
    if (input.storage == last_read_.first) loss_reader_ = last_read_.second;
  } else if (call.op->has(Fact::Orders) && input.elements() == 1) {
    if (const Taint taint = TaintTracker::best(tracker.taints_of(input)))
      pending_.note_comparison(taint->origin->serial);
  } else if (input.written && call.op->has(Fact::MakesZeros) &&
             input.role.text() == kGradientRole) {
    pending_.note_other_path();
  } else if (input.written && call.where.phase == Phase::Optimizer && input.is_parameter()) {
    pending_.note_update();
  }
}

void Responses::note_test(const TaintTracker::Taints& taints, const TaintTracker& tracker) {
  tests_after_backward_ |= is_after_backward_;
  for (const Taint& taint : taints) {
    for_each_share(taint, [&](const Taint& share) {
      share->origin->was_tested = true;
      pending_.note_test(share->origin->serial, tracker.newest_origin());
      if (share->passed_backward || model::is_backward(share->origin->call))
        pending_.note_other_path();
    });
  }
}

bool Responses::is_tested_in_source(const Site& site) {
  constexpr int kLinesSearched = 5;
  const auto [known, is_new] = tested_in_source_.try_emplace(&site);
  if (!is_new) return known->second;
  const std::string line = quoted_line(site.file, site.line, site.text);
  if (tests_in_line(line, "")) return known->second = true;
  const size_t assignment = line.find(" = ");
  if (assignment == std::string::npos) return false;
  const std::string name = line.substr(0, assignment) + ')';
  const std::vector<std::string> lines = lines_in(std::string(site.file.text()));
  return known->second = std::ranges::any_of(
             lines | std::views::drop(std::max(site.line, 0)) | std::views::take(kLinesSearched),
             [&](const std::string& later) { return tests_in_line(later, name); });
}

}  // namespace simple_trace::rules::nan
