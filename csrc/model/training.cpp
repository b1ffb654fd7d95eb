#include "model/training.h"

#include <algorithm>
#include <cmath>

#include "model/operands.h"

namespace simple_trace::model {
namespace {

constexpr size_t kMostFollowedStorages = 200'000;
constexpr size_t kMostFollowedParameters = 50'000;
constexpr size_t kMostLosses = 16;
constexpr double kSmallestLossScale = 100;

StorageSpan span_of(const TensorInfo& tensor) {
  constexpr double kMostElements = 1e17;
  return {tensor.storage, std::clamp<int64_t>(tensor.offset, 0, kMostElements),
          static_cast<int64_t>(std::clamp(tensor.elements(), 0.0, kMostElements))};
}

// Visits the entries whose spans, as `span_in` gives them, overlap this one.
template <class Table, class FootprintOf, class Visit>
void for_each_overlapping(Table& table, const StorageSpan& span, const FootprintOf& span_in,
                          const Visit& visit) {
  auto entry =
      std::reverse_iterator(table.lower_bound({span.storage, span.offset + span.elements}));
  for (; entry != table.rend() && entry->first.first == span.storage; ++entry) {
    if (entry->first.second + span_in(entry->second).elements <= span.offset) return;
    visit(entry->second);
  }
}

double norm_or_infinity(const stats::Summary& summary) {
  return summary.all_finite() ? summary.norm : HUGE_VAL;
}

bool are_same(const stats::Summary& a, const stats::Summary& b) {
  return std::tie(a.norm, a.mean, a.min, a.max) == std::tie(b.norm, b.mean, b.min, b.max);
}

}  // namespace

void Training::begin(const Call& call) {
  const Owner owner = nesting_.begin(call);
  forget_new(call.arguments);
  if (owner == Owner::Program && call.depth == 0) follow_backward(call);
}

void Training::follow_backward(const Call& call) {
  if (!is_backward(call)) {
    // Another thread may be loading data meanwhile.
    if (call.thread != trainer_ && trainer_ != ThreadId{}) return;
    end_backward();
    if (!call.op->has(Fact::StartsBackward)) losses_.clear();
  } else if (!std::exchange(is_in_backward_, true)) {
    end_update_by_hand();
    for (Loss& loss : losses_) loss.call.where = loss.call.where.seen_from(call.where);
    trainer_ = losses_.empty() ? ThreadId{} : losses_.front().call.thread;
    tell([&](TrainingObserver& observer) { observer.backward_begins(losses_); });
    losses_.clear();
  }
}

void Training::finish() {
  end_backward();
  end_update_by_hand();
}

void Training::end_backward() {
  if (std::exchange(is_in_backward_, false))
    tell([](TrainingObserver& observer) { observer.backward_ended(); });
}

void Training::end(const Call& call) {
  const Owner owner = nesting_.end(call);
  forget_new(call.results);
  if (owner == Owner::Program && !call.raised) {
    if (!call.op->is(Op::kView | Op::kDelegates) || call.op->is(Op::kBringsData)) {
      for (const Value& argument : call.arguments) {
        if (has_storage(argument) && argument.tensor.stats.summary) note_stats(argument.tensor);
      }
      tell([&](TrainingObserver& observer) { observer.computed(call); });
      for (const Value& result : call.results) {
        if (has_storage(result)) note_write(call, result.tensor);
      }
      has_loss_scaler_ |= call.op->has(Fact::ChecksScaledGradients, Fact::UpdatesLossScale);
    }
    if (call.depth == 0 && !is_backward(call)) end_top_level(call);
  }
  for (const uint64_t storage : call.freed) forget(storage);
}

void Training::forget_new(const Values& values) {
  for (const Value& value : values) {
    if (has_storage(value) && value.tensor.is_new) forget(value.tensor.storage);
  }
}

void Training::forget(uint64_t storage) {
  const auto erase_from = [storage](auto& table, const auto& erasing) {
    for (auto entry = table.lower_bound({storage, 0});
         entry != table.end() && entry->first.first == storage;) {
      erasing(*entry);
      entry = table.erase(entry);
    }
  };
  storages_.erase(storage);
  if (!from_gradients_.empty()) from_gradients_.erase(storage);
  if (scaled_loss_.first == storage) scaled_loss_ = {};
  erase_from(parameters_, [&](const auto& entry) {
    tell([&](TrainingObserver& observer) { observer.parameter_dies(*entry.second); });
  });
  erase_from(gradients_, [](const auto& entry) {
    if (const auto parameter = entry.second.lock()) parameter->gradient = {};
  });
  tell([storage](TrainingObserver& observer) { observer.forget(storage); });
}

void Training::remember(const StorageSpan& span, const stats::Summary& stats) {
  empty_if_full(storages_, kMostFollowedStorages, "tensors with statistics", coverage_);
  storages_[span.storage] = {stats, span.offset, span.elements};
}

void Training::note_stats(const TensorInfo& tensor) {
  const StorageSpan span = span_of(tensor);
  remember(span, *tensor.stats.summary);
  if (tensor.role.empty() && !tensor.is_parameter()) return;
  const std::pair place(span.storage, span.offset);
  if (const auto found = parameters_.find(place);
      found != parameters_.end() && found->second->span == span)
    found->second->stats = tensor.stats.summary;
  const auto found = gradients_.find(place);
  const auto owner = found != gradients_.end() ? found->second.lock() : nullptr;
  if (owner && owner->gradient == span && !owner->gradient_norm)
    owner->gradient_norm = norm_or_infinity(*tensor.stats.summary);
}

void Training::note_write(const Call& call, const TensorInfo& result) {
  const StorageSpan span = span_of(result);
  const auto& stats = result.stats.summary;
  if (!stats) {
    storages_.erase(span.storage);
  } else {
    remember(span, *stats);
  }
  if (!result.written || call.op->is(Op::kAllocation)) return;
  for_each_overlapping(
      parameters_, span, [](const auto& parameter) { return parameter->span; },
      [&](const auto& parameter) {
        const auto now = parameter->span == span ? stats : std::nullopt;
        ++parameter->writes;
        if (!now || !parameter->stats || !are_same(*now, *parameter->stats)) ++parameter->changes;
        parameter->stats = now;
      });
  const auto span_in = [](const std::weak_ptr<Parameter>& owner) {
    const auto parameter = owner.lock();
    return parameter ? parameter->gradient : StorageSpan{};
  };
  for_each_overlapping(gradients_, span, span_in, [&](const std::weak_ptr<Parameter>& owner) {
    const auto parameter = owner.lock();
    if (!parameter) return;
    if (parameter->is_being_updated) end_update_by_hand();
    const bool is_whole =
        span.offset <= parameter->gradient.offset && span.elements >= parameter->gradient.elements;
    const bool clears = is_whole &&
                        call.op->has(Fact::MakesZeros, Fact::FillsWithArgument, Fact::Mul) &&
                        stats && stats->norm == 0;
    // Clipping and unscaling run inside the step if that has a closure.
    if (call.where.phase != Phase::Optimizer ||
        call.op->has(Fact::Mul, Fact::ChecksScaledGradients)) {
      parameter->gradient_was_zeroed = clears && !is_backward(call);
      parameter->gradient_norm = stats && (clears || span == parameter->gradient)
                                     ? std::optional(norm_or_infinity(*stats))
                                     : std::nullopt;
    }
    parameter->gradient_is_clear = clears || (parameter->gradient_is_clear && is_backward(call));
    tell([&](TrainingObserver& observer) { observer.gradient_written(*parameter, call, result); });
  });
}

void Training::end_top_level(const Call& call) {
  if (call.op->has(Fact::StartsBackward)) note_loss(call);
  if (call.op->has(Fact::Mul)) note_scale(call);
  if (call.op->has(Fact::ReplacesData)) note_replaced_data(call);
  const bool is_optimizers = call.where.phase == Phase::Optimizer;
  // There are no training events of torch::optim, so its steps are found like those by hand.
  if (!(is_optimizers && has_optimizer_) && call.where.site->module.empty() && !gradients_.empty())
    follow_gradients(call);
  if (!is_optimizers) note_uses(call);
  tell([&](TrainingObserver& observer) { observer.ran_forward(call); });
}

void Training::note_loss(const Call& call) {
  const TensorInfo* tensor = tensor_in(call.arguments, 0);
  if (tensor == nullptr || tensor->elements() != 1) return;
  if (losses_.size() == kMostLosses)
    return coverage_.skip("a backward pass has more losses than the rules of training follow");
  end_backward();
  Loss& loss = losses_.emplace_back(Loss{call});
  trainer_ = call.thread;
  const stats::Summary* stats = stats_of(*tensor);
  if (stats == nullptr || !stats->all_finite()) return;
  loss.is_scaled = scaled_loss_.first == tensor->storage;
  loss.value = loss.is_scaled ? scaled_loss_.second : stats->mean;
}

void Training::note_replaced_data(const Call& call) {
  const TensorInfo* old = tensor_in(call.arguments, 0);
  const TensorInfo* data = tensor_in(call.arguments, 1);
  // Module.to() does this even if it has nothing to move.
  if (old == nullptr || data == nullptr || span_of(*old) == span_of(*data)) return;
  const auto entry = parameters_.extract({old->storage, old->offset});
  if (!entry) return;
  Parameter& parameter = *entry.mapped();
  parameter.span = span_of(*data);
  ++parameter.writes;
  ++parameter.changes;
  const stats::Summary* stats = stats_of(parameter.span);
  parameter.stats = stats != nullptr ? std::optional(*stats) : std::nullopt;
  parameters_[{parameter.span.storage, parameter.span.offset}] = entry.mapped();
}

// Initialising or copying a parameter is no use of it.
void Training::note_uses(const Call& call) {
  const TensorInfo* result = tensor_in(call.results, 0);
  const bool builds_graph = result != nullptr && result->in_graph && !result->written;
  if (!builds_graph && call.where.site->module.empty() && !call.op->is(Op::kCompiled)) return;
  for (const Value& argument : call.arguments) {
    if (!has_storage(argument) || !argument.tensor.trainable) continue;
    const TensorInfo& tensor = argument.tensor;
    Parameter* parameter = parameter_of(tensor);
    if (parameter == nullptr) parameter = meet(span_of(tensor), tensor.parameter).get();
    if (builds_graph || parameter->gradients == 0 || call.op->is(Op::kCompiled))
      parameter->use.take_head_of(call);
    parameter->steps_at_use = steps_;
  }
}

// A scaler multiplies the loss by a tensor. A large number may be a scale too, or else a weight.
void Training::note_scale(const Call& call) {
  const Values& arguments = call.arguments;
  if (arguments.size() != 2 || call.results.size() != 1 || !has_storage(call.results[0]) ||
      !has_storage(arguments[0]) || !arguments[0].tensor.in_graph ||
      call.results[0].tensor.elements() != 1) {
    return;
  }
  const Value& other = arguments[1];
  const stats::Summary* product = stats_of(call.results[0].tensor);
  const stats::Summary* by =
      has_storage(other) && !other.tensor.in_graph ? stats_of(other.tensor) : nullptr;
  const double factor = by != nullptr                      ? by->mean
                        : other.kind == Value::Kind::Int   ? static_cast<double>(other.integer)
                        : other.kind == Value::Kind::Float ? other.real
                                                           : 0;
  int exponent = 0;
  const bool is_scale =
      by != nullptr ? std::frexp(factor, &exponent) == 0.5 && (factor > 1 || has_loss_scaler_)
                    : factor >= kSmallestLossScale;
  scaled_loss_ = {};
  if (is_scale && product != nullptr)
    scaled_loss_ = {call.results[0].tensor.storage, product->mean / (by != nullptr ? factor : 1)};
}

bool Training::has_room_for_a_parameter(size_t count) {
  return has_room(count, kMostFollowedParameters, "parameters", coverage_);
}

const std::shared_ptr<Parameter>& Training::meet(const StorageSpan& span, Symbol name) {
  const std::pair place(span.storage, span.offset);
  const auto known = parameters_.find(place);
  // An optimizer may hold a flat buffer that begins with one of the model's parameters.
  const bool is_followed =
      known == parameters_.end()
          ? has_room_for_a_parameter(parameters_.size())
          : known->second->steps_held == 0 || known->second->span.elements <= span.elements;
  std::shared_ptr<Parameter>& parameter =
      span.storage != 0 && is_followed ? parameters_[place] : unknown_ = nullptr;
  if (!parameter || parameter->span != span) {
    parameter = std::make_shared<Parameter>();
    parameter->serial = ++serials_;
    parameter->span = span;
    if (const stats::Summary* stats = stats_of(span)) parameter->stats = *stats;
  }
  if (!name.empty()) parameter->name = name;
  return parameter;
}

bool Training::place_gradient(const std::shared_ptr<Parameter>& parameter,
                              const TrainingEvent& seen) {
  const bool is_new = seen.gradient != parameter->gradient || parameter->gradient_serial == 0 ||
                      (seen.gradient.storage == 0 && seen.kind == TrainingEvent::Kind::Gradient);
  if (is_new) {
    gradients_.erase({parameter->gradient.storage, parameter->gradient.offset});
    parameter->gradient = seen.gradient;
    ++parameter->gradient_serial;
    parameter->gradient_was_zeroed = false;
    empty_if_full(gradients_, kMostFollowedStorages, "gradients", coverage_);
    if (seen.gradient.storage != 0)
      gradients_[{seen.gradient.storage, seen.gradient.offset}] = parameter;
    const stats::Summary* stats = stats_of(seen.gradient);
    parameter->gradient_norm =
        stats != nullptr ? std::optional(norm_or_infinity(*stats)) : std::nullopt;
  }
  const bool may_be_scratch =
      seen.kind == TrainingEvent::Kind::Held && parameter->gradient_norm && !is_new;
  if (!std::isnan(seen.gradient_norm) && !may_be_scratch)
    parameter->gradient_norm = seen.gradient_norm;
  return is_new;
}

void Training::add(const TrainingEvent& training_event) {
  using enum TrainingEvent::Kind;
  if (training_event.kind == Gradient) {
    const std::shared_ptr<Parameter> parameter = meet(training_event.tensor, training_event.name);
    const bool is_new = place_gradient(parameter, training_event);
    const bool was_clear = std::exchange(parameter->gradient_is_clear, false);
    parameter->gradient_was_zeroed = false;
    ++parameter->gradients;
    has_optimizer_ |= training_event.has(TrainingEvent::kOptimizerExists);
    // A sparse gradient cannot be followed, so it may have been either.
    const bool accumulated = training_event.gradient.storage == 0 || (!is_new && !was_clear);
    tell([&](TrainingObserver& observer) {
      observer.gradient_arrived(*parameter, training_event, accumulated);
    });
  } else if (training_event.kind == Held) {
    if (training_event.tensor.storage == 0 || !has_room_for_a_parameter(held_.size())) return;
    const std::shared_ptr<Parameter> parameter = meet(training_event.tensor, training_event.name);
    parameter->optimizer = training_event.updater;
    longest_training_ = std::max(longest_training_, ++parameter->steps_held);
    if (training_event.has(TrainingEvent::kHasGradient)) {
      place_gradient(parameter, training_event);
      parameter->steps_at_gradient = steps_;
    }
    held_.push_back({parameter, training_event});
  } else if (training_event.kind == Stepped) {
    ++steps_;
    // `keep` may have dropped the end of another optimizer's step.
    std::erase_if(held_, [&](const model::Held& held) {
      return held.seen.updater != training_event.updater;
    });
    tell([&](TrainingObserver& observer) { observer.stepped(training_event, held_); });
    held_.clear();
  } else {
    const auto found =
        parameters_.find({training_event.tensor.storage, training_event.tensor.offset});
    Parameter* parameter = found != parameters_.end() ? found->second.get() : nullptr;
    if (parameter != nullptr && training_event.moved != 0) ++parameter->changes;
    tell([&](TrainingObserver& observer) { observer.sighted(training_event, parameter); });
  }
}

Parameter* Training::parameter_of(const TensorInfo& tensor) const {
  const StorageSpan span = span_of(tensor);
  const auto entry = std::reverse_iterator(parameters_.upper_bound({span.storage, span.offset}));
  if (entry == parameters_.rend() || entry->first.first != span.storage) return nullptr;
  const StorageSpan& whole = entry->second->span;
  return span.offset < whole.offset + whole.elements ? entry->second.get() : nullptr;
}

const stats::Summary* Training::stats_of(const TensorInfo& tensor) const {
  return tensor.stats.summary ? &*tensor.stats.summary : stats_of(span_of(tensor));
}

const stats::Summary* Training::stats_of(const StorageSpan& span) const {
  const auto found = storages_.find(span.storage);
  const bool fits = found != storages_.end() && found->second.offset == span.offset &&
                    found->second.elements == span.elements;
  return fits ? &found->second.stats : nullptr;
}

}  // namespace simple_trace::model
