#include "rules/no_gradient/cuts.h"

#include <cmath>

namespace simple_trace::rules {
namespace {

constexpr size_t kMostEscapes = 64;
constexpr int kMostLinesApart = 10;

bool share_a_line(const Site& a, const Site& b) {
  return std::tie(a.file, a.line, a.caller_file, a.caller_line) ==
         std::tie(b.file, b.line, b.caller_file, b.caller_line);
}

bool follows_closely(const Site& later, const Site& earlier) {
  return later.module == earlier.module && later.file == earlier.file &&
         (!later.module.empty() || std::abs(later.line - earlier.line) <= kMostLinesApart);
}

// A round number may be equal by chance.
bool is_same_number(double found, double escaped) {
  return static_cast<float>(found) == static_cast<float>(escaped) &&
         std::round(escaped * 64) != escaped * 64;
}

}  // namespace

void Cuts::note_graph(const TrainingEvent& event) {
  const bool is_off = event.has(TrainingEvent::kGraphIsOff);
  const bool was_off_outside = graph_.is_off && graph_.checkpoint == nullptr;
  // A checkpoint under the program's own no_grad() is not to blame.
  if (is_off && was_off_outside && graph_.thread == event.at.thread) return;
  graph_ = {event.at.thread, is_off, event.at,
            is_off && event.has(TrainingEvent::kInCheckpoint) ? event.at.where.site : nullptr};
}

void Cuts::start_again() {
  marks_.clear();
  escapes_.clear();
}

void Cuts::cut(Mark& mark, Kind kind, const Call& at) {
  if (mark.uncut.empty()) return;
  cuts_.reserve(kMostCuts);
  auto found = std::ranges::find_if(cuts_, [&](const Cut& other) {
    return other.kind == kind && share_a_line(*other.at.where.site, *at.where.site);
  });
  if (found == cuts_.end() && cuts_.size() < kMostCuts)
    found = cuts_.insert(cuts_.end(), {kind, at.head()});
  if (kind == Kind::GraphOff) {
    mark.suspended = mark.uncut;
  } else {
    mark.cuts &= ~std::exchange(mark.passed, {});
  }
  if (found != cuts_.end()) {
    found->sources |= mark.uncut;
    mark.cuts.set(found - cuts_.begin());
  } else {
    dropped_ |= mark.uncut;
  }
  mark.uncut.clear();
}

void Cuts::cut_if_new_leaf(Mark& mark, const TensorInfo& tensor, const Call& user) {
  if (!tensor.trainable) return;
  const bool is_copy = mark.leaving && mark.leaving->first == Kind::Tensor;
  cut(mark, is_copy ? Kind::Tensor : Kind::Leaf, mark.leaving ? *mark.leaving->second : user);
}

std::pair<Cuts::Kind, Call> Cuts::cause_while_off(const Call& call) const {
  if (call.op->is(Op::kCompiled)) return {Kind::Compiled, call.head()};
  if (graph_.checkpoint != nullptr && !graph_.is_fed) return {Kind::Checkpoint, graph_.first};
  return {Kind::GraphOff, graph_.checkpoint != nullptr ? call.head() : graph_.first};
}

Cuts::Mark Cuts::mark_of(const Value& value, const Call& user) {
  const Mark* known = marks_.find(value);
  Mark mark = known != nullptr ? *known : Mark{};
  if (value.tensor.in_graph && !value.tensor.trainable && !mark.suspended.empty()) {
    mark.uncut |= std::exchange(mark.suspended, {});
    for (size_t i = 0; i < cuts_.size(); ++i)
      mark.passed[i] = mark.cuts[i] && cuts_[i].kind == Kind::GraphOff;
  }
  if (const auto source = model::has_storage(value) ? source_of_(value.tensor) : std::nullopt) {
    mark.uncut.insert(*source);
  } else if (known != nullptr) {
    cut_if_new_leaf(mark, value.tensor, user);
  }
  return mark;
}

void Cuts::add(const Call& call) {
  const Op& op = *call.op;
  // An optimizer's own ops run with the graph off, and those of its closure with the graph on.
  if (call.where.phase == Phase::Optimizer && graph_.is_off) return;
  for (const Value& argument : call.arguments)
    graph_.is_fed |=
        model::has_storage(argument) && argument.tensor.in_graph && !argument.tensor.is_parameter();
  const bool takes_tensor = model::tensor_in(call.arguments, 0) != nullptr;
  const TensorInfo* result = model::tensor_in(call.results, 0);
  const bool gives_number =
      op.has(Fact::Syncs) && !call.results.empty() && call.results[0].kind == Value::Kind::Float;
  if (takes_tensor && (gives_number || op.has(Fact::EndsConversion))) {
    note_escape(call, gives_number);
  } else if (takes_tensor && op.has(Fact::Detaches)) {
    note_detach(call);
  } else if (result != nullptr && op.is(Op::kBringsData)) {
    const Mark mark = brought_back(call, *result);
    marks_.set_results(call, mark.any() ? std::optional(mark) : std::nullopt);
  } else if (const auto* any = std::ranges::find_if(call.results, model::has_storage);
             any != call.results.end()) {
    note_result(call, any->tensor);
  }
}

void Cuts::note_escape(const Call& call, bool gives_number) {
  Mark mark = mark_of(call.arguments[0], call);
  if (!mark.any() || call.where.label.text() == kPrintingLabel) return;
  if (escapes_.size() == kMostEscapes) escapes_.pop_front();
  const TensorInfo& tensor = call.arguments[0].tensor;
  const stats::Summary* stats = training_.stats_of(tensor);
  escapes_.push_back({std::move(mark), call.head(),
                      gives_number ? std::optional(call.results[0].real) : std::nullopt,
                      stats != nullptr ? stats->norm : 0, tensor.elements()});
}

void Cuts::note_detach(const Call& call) {
  Mark mark = mark_of(call.arguments[0], call);
  if (mark.uncut.empty()) return;
  const TensorInfo& tensor = call.arguments[0].tensor;
  // torch.tensor(t) detaches t, copies it, and detaches the copy in place.
  const bool ends_copy = tensor.written && !tensor.in_graph && mark.leaving &&
                         mark.leaving->first == Kind::Detach &&
                         mark.leaving->second->where.site == call.where.site;
  if (tensor.in_graph || ends_copy)
    mark.leaving = {ends_copy ? Kind::Tensor : Kind::Detach, std::make_shared<Call>(call.head())};
  if (graph_.is_off) mark.leaving.reset();
  marks_.set(tensor, std::move(mark));
}

void Cuts::note_result(const Call& call, const TensorInfo& result) {
  const Op& op = *call.op;
  if (model::gives_view(call)) return;
  Mark mark =
      op.is(Op::kAllocation) || op.has(Fact::IgnoresValues) ? Mark{} : mark_of_result(call, result);
  if (result.written && !result.fills_storage) {
    if (mark.any()) marks_.set(result, mark);
  } else {
    marks_.set_results(call, mark.any() ? std::optional(mark) : std::nullopt);
    // The indices that topk or max gives beside its values have no derivative.
    for (const Value& other : call.results) {
      if (result.in_graph && model::has_storage(other) && !other.tensor.in_graph &&
          !mark.uncut.empty())
        cut(marks_[other.tensor], Kind::Discrete, call);
    }
  }
  if (!op.is(Op::kAllocation) && !op.has(Fact::Copies)) {
    for (Escape& escape : escapes_) escape.is_fresh = false;
  }
}

Cuts::Mark Cuts::mark_of_result(const Call& call, const TensorInfo& result) {
  const Op& op = *call.op;
  const bool is_off = op.is(Op::kCompiled) || (graph_.is_off && graph_.thread == call.thread);
  Mark merged;
  const auto add = [&](const Mark& mark) {
    merged.uncut |= mark.uncut;
    merged.cuts |= mark.cuts;
    merged.passed |= mark.passed;
    if (is_off) merged.suspended |= mark.suspended;
  };
  for (const Value& argument : call.arguments) {
    if (!model::has_storage(argument) ||
        (!model::is_input(call, argument) && argument.tensor.fills_storage))
      continue;
    Mark mark = mark_of(argument, call);
    const bool in_graph = argument.tensor.in_graph;
    if (mark.uncut.empty()) {
      add(mark);
      continue;
    }
    if (in_graph && is_off) {
      const auto [kind, at] = cause_while_off(call);
      cut(mark, kind, at);
    } else if (in_graph && !result.in_graph) {
      cut(mark, Kind::Discrete, call);
    } else if (in_graph && op.has(Fact::Flat)) {
      cut(mark, Kind::Flat, call);
    } else if (!in_graph && model::copies_first_argument(op)) {
      merged.leaving = mark.leaving
                           ? mark.leaving
                           : std::pair(Kind::Data, std::make_shared<const Call>(call.head()));
    } else if (!in_graph && mark.leaving) {
      cut(mark, mark.leaving->first, *mark.leaving->second);
    } else if (!in_graph) {
      const auto [kind, at] = is_off ? cause_while_off(call) : std::pair(Kind::Data, call.head());
      cut(mark, kind, at);
    }
    add(mark);
  }
  add_numbers(call, merged);
  return merged;
}

void Cuts::add_numbers(const Call& call, Mark& mark) {
  for (const Value& argument : call.arguments) {
    if (argument.kind != Value::Kind::Float) continue;
    for (const Escape& escape : escapes_) {
      const bool is_on_its_line = escape.is_fresh && escape.at.where.site == call.where.site;
      if (!escape.number || !(is_on_its_line || is_same_number(argument.real, *escape.number)))
        continue;
      Mark number = escape.mark;
      cut(number, Kind::Number, escape.at);
      mark.cuts |= number.cuts;
    }
  }
}

// No op links what left torch with what comes back, so that is judged by their lines and values.
Cuts::Mark Cuts::brought_back(const Call& call, const TensorInfo& result) {
  const auto& stats = result.stats.summary;
  const Site& site = *call.where.site;
  const bool has_same_number =
      stats && std::ranges::any_of(escapes_, [&](const Escape& escape) {
        return escape.number && (is_same_number(stats->min, *escape.number) ||
                                 is_same_number(stats->max, *escape.number));
      });
  Mark merged;
  for (const Escape& escape : escapes_) {
    const Site& left_at = *escape.at.where.site;
    const bool is_next = escape.is_fresh && follows_closely(site, left_at);
    const bool is_sure =
        &left_at == &site ||
        (escape.number ? has_same_number && follows_closely(site, left_at) : is_next);
    if (!is_sure && !(is_next && !site.module.empty())) continue;
    Mark mark = escape.mark;
    const std::bitset<kMostCuts> before = mark.cuts;
    const Kind kind = !model::is_floating_point(result) ? Kind::Discrete
                      : !is_sure                        ? Kind::Number
                      : escape.number                   ? Kind::Tensor
                                                        : Kind::Numpy;
    cut(mark, kind, escape.number ? call : escape.at);
    merged.cuts |= mark.cuts;
    for (size_t i = 0; i < cuts_.size() && stats && &left_at != &site && !escape.number; ++i) {
      if (!mark.cuts[i] || before[i]) continue;
      const auto earlier = std::exchange(cuts_[i].norms, std::pair(escape.norm, stats->norm));
      // Outside a module, the next batch often comes from numpy just after a result went there.
      const bool may_be_data = site.module.empty() && result.elements() != escape.elements;
      cuts_[i].is_in_doubt |= may_be_data || (earlier && earlier->first != escape.norm &&
                                              earlier->second == stats->norm);
    }
  }
  return merged;
}

std::vector<const Cuts::Cut*> Cuts::behind(const Call& loss) {
  std::vector<const Cut*> found;
  Mark* mark = marks_.find(loss.arguments[0]);
  if (mark != nullptr) cut_if_new_leaf(*mark, loss.arguments[0].tensor, loss);
  for (size_t i = 0; mark != nullptr && i < cuts_.size(); ++i) {
    if (mark->cuts[i]) found.push_back(&cuts_[i]);
  }
  return found;
}

}  // namespace simple_trace::rules
