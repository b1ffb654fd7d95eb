#include "model/training.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "model/operands.h"

namespace simple_trace::model {
namespace {

constexpr size_t kMostFollowedStorages = 200'000;
constexpr size_t kMostFollowedParameters = 50'000;
constexpr double kSmallestLossScale = 100;

// Visits the entries whose spans, as `span_in` gives them, overlap this one.
template <class Table, class SpanIn, class Visit>
void for_each_overlapping(Table& table, const StorageSpan& span, const SpanIn& span_in,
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

Training::Training(Events& events, Storages& storages)
    : events_(events),
      storages_(storages),
      values_(storages),
      from_gradients_(storages, {kMostFollowedStorages / 2, "tensors made from gradients"}) {
  subscribe(storages.released, &Training::release);
}

void Training::add(const Call& call) {
  if (!call.op->is(Op::kView | Op::kDelegates) || call.op->is(Op::kBringsData)) {
    for (const Value& argument : call.arguments) {
      if (has_storage(argument) && argument.tensor.stats.summary) note_stats(argument.tensor);
    }
    events_.computed(call);
    const bool is_random = values_.gives_random_values(call);
    for (const Value& result : call.results) {
      if (!has_storage(result)) continue;
      values_.note_write(call, result.tensor, is_random);
      note_write(call, result.tensor);
    }
    has_loss_scaler_ |= call.op->has(Fact::ChecksScaledGradients, Fact::UpdatesLossScale);
  }
  if (call.depth == 0 && !is_backward(call)) end_top_level(call);
}

void Training::release(uint64_t address, const TensorInfo* /*argument*/) {
  const auto erase_from = [address](auto& table, const auto& erasing) {
    for (auto entry = table.lower_bound({address, 0});
         entry != table.end() && entry->first.first == address;) {
      erasing(entry->second);
      entry = table.erase(entry);
    }
  };
  erase_from(parameters_, [&](const auto& parameter) { events_.parameter_freed(*parameter); });
  erase_from(gradients_, [](const auto& owner) {
    if (const auto parameter = owner.lock()) parameter->gradient = {};
  });
}

void Training::note_stats(const TensorInfo& tensor) {
  const StorageSpan span = span_of(tensor);
  values_.note_read(tensor);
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
  if (!result.written || call.op->is(Op::kAllocation)) return;
  const StorageSpan span = span_of(result);
  const auto& stats = result.stats.summary;
  // FSDP fills a parameter from its shards before each use, which trains nothing.
  const bool is_gathering = call.where.label.text().starts_with("FSDP::");
  for_each_overlapping(
      parameters_, span, [](const auto& parameter) { return parameter->span; },
      [&](const auto& parameter) {
        const auto now = parameter->span == span ? stats : std::nullopt;
        if (!is_gathering) ++parameter->writes;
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
    events_.gradient_written(*parameter, call);
  });
}

void Training::end_top_level(const Call& call) {
  if (call.op->has(Fact::Mul)) note_scale(call);
  if (call.op->has(Fact::ReplacesData)) note_replaced_data(call);
  const bool is_optimizers = call.where.phase == Phase::Optimizer;
  // There are no training events of torch::optim, so its steps are found like those by hand.
  if (!(is_optimizers && has_optimizer_) && call.where.site->module.empty() && !gradients_.empty())
    follow_gradients(call);
  if (!is_optimizers) note_uses(call);
  if (!is_optimizers && call.op->has(Fact::Layer)) note_layer(call);
  events_.ran_forward(call);
}

Loss Training::loss_at(const Call& call) const {
  const TensorInfo& tensor = call.arguments[0].tensor;
  const stats::Summary* stats = stats_of(tensor);
  if (stats == nullptr || !stats->all_finite()) return {call};
  const bool is_scaled = storages_.has_id(tensor, scaled_loss_);
  return {call, is_scaled ? unscaled_loss_ : stats->mean, is_scaled};
}

void Training::note_replaced_data(const Call& call) {
  if (call.where.label.text().starts_with("FullyShardedDataParallel."))
    storages_.coverage.skip(
        "FullyShardedDataParallel hides the gradients of single parameters, so one that does not "
        "learn is missed; fully_shard does not");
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
  const stats::Summary* stats = values_.stats_of(parameter.span);
  parameter.stats = stats != nullptr ? std::optional(*stats) : std::nullopt;
  parameters_[{parameter.span.storage, parameter.span.offset}] = entry.mapped();
}

// Initialising or copying a parameter is no use of it.
void Training::note_uses(const Call& call) {
  const TensorInfo* result = tensor_in(call.results, 0);
  const bool builds_graph =
      result != nullptr && result->in_graph && !result->written && !result->trainable;
  if (!builds_graph && call.where.site->module.empty() && !call.op->is(Op::kCompiled)) return;
  for (const Value& argument : call.arguments) {
    if (!has_storage(argument) || !argument.tensor.trainable) continue;
    const TensorInfo& tensor = argument.tensor;
    Parameter* parameter = parameter_of(tensor);
    if (parameter == nullptr) parameter = meet(span_of(tensor), tensor.parameter).get();
    if (builds_graph || parameter->gradients == 0 || call.op->is(Op::kCompiled))
      parameter->use.take_head_of(call);
    parameter->steps_at_use = steps_;
    parameter->is_matrix |= tensor.shape.size() > 1 && call.op->has(Fact::Layer);
  }
}

void Training::note_layer(const Call& call) {
  const TensorInfo* weight = nullptr;
  const TensorInfo* input = nullptr;
  for (const Value& argument : call.arguments | std::views::reverse) {
    if (!has_storage(argument)) continue;
    if (!argument.tensor.is_parameter()) input = &argument.tensor;
    if (argument.tensor.is_parameter() && argument.tensor.shape.size() > 1)
      weight = &argument.tensor;
  }
  if (weight == nullptr || input == nullptr) return;
  const WeightKey key = key_of(weight->parameter, span_of(*weight));
  if (std::exchange(awaits_first_layer_, false) && !input->in_graph) {
    empty_if_full(first_layers_, kMostFollowedParameters, "first layers", storages_.coverage);
    first_layers_.insert(key);
  }
  events_.layer_ran({call, *weight, *input, key, !input->in_graph && first_layers_.contains(key)});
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
  const double factor = by != nullptr ? by->mean : number_in(other).value_or(0);
  int exponent = 0;
  const bool is_scale =
      by != nullptr ? std::frexp(factor, &exponent) == 0.5 && (factor > 1 || has_loss_scaler_)
                    : factor >= kSmallestLossScale;
  scaled_loss_ = 0;
  if (!is_scale || product == nullptr) return;
  scaled_loss_ = storages_.id_of(call.results[0].tensor);
  unscaled_loss_ = product->mean / (by != nullptr ? factor : 1);
}

bool Training::has_room_for_a_parameter(size_t count) {
  return has_room(count, kMostFollowedParameters, "parameters", storages_.coverage);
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
    if (const stats::Summary* stats = values_.stats_of(span)) parameter->stats = *stats;
    parameter->initialiser = values_.writer_of(span.storage);
    parameter->began_constant = parameter->stats && parameter->stats->min == parameter->stats->max;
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
    empty_if_full(gradients_, kMostFollowedStorages, "gradients", storages_.coverage);
    if (seen.gradient.storage != 0)
      gradients_[{seen.gradient.storage, seen.gradient.offset}] = parameter;
    const stats::Summary* stats = values_.stats_of(seen.gradient);
    parameter->gradient_norm =
        stats != nullptr ? std::optional(norm_or_infinity(*stats)) : std::nullopt;
  }
  const bool may_be_scratch =
      seen.kind == TrainingEvent::Kind::Held && parameter->gradient_norm && !is_new;
  if (!std::isnan(seen.gradient_norm) && !may_be_scratch)
    parameter->gradient_norm = seen.gradient_norm;
  return is_new;
}

std::shared_ptr<Parameter> Training::shard_named(Symbol name) const {
  const auto found = shards_.empty() ? shards_.end() : shards_.find(name.id());
  return found != shards_.end() ? found->second.lock() : nullptr;
}

void Training::note_gradient(const TrainingEvent& event) {
  // The gradient of what FSDP has gathered is on its way to the shard.
  const std::shared_ptr<Parameter> shard =
      event.has(TrainingEvent::kIsDTensor) ? nullptr : shard_named(event.name);
  const std::shared_ptr<Parameter> parameter = shard ? shard : meet(event.tensor, event.name);
  const bool is_new = shard ? shard->gradient.storage == 0 : place_gradient(parameter, event);
  if (const stats::Summary* stats = shard ? values_.stats_of(event.gradient) : nullptr)
    shard->gradient_norm = norm_or_infinity(*stats);
  const bool was_clear = std::exchange(parameter->gradient_is_clear, false);
  parameter->gradient_was_zeroed = false;
  ++parameter->gradients;
  parameter->has_had_gradient |= parameter->gradient_norm != 0;
  has_optimizer_ |= event.has(TrainingEvent::kOptimizerExists);
  // A sparse gradient cannot be followed, so it may have been either.
  const bool accumulated = event.gradient.storage == 0 || (!is_new && !was_clear);
  events_.gradient_arrived(*parameter, event, accumulated);
}

void Training::add(const TrainingEvent& event) {
  using enum TrainingEvent::Kind;
  if (event.kind == Gradient) {
    note_gradient(event);
  } else if (event.kind == Held) {
    if (event.tensor.storage == 0 || !has_room_for_a_parameter(held_.size())) return;
    const std::shared_ptr<Parameter> parameter = meet(event.tensor, event.name);
    parameter->optimizer = event.updater;
    if (event.has(TrainingEvent::kIsDTensor) && !event.name.empty())
      shards_[event.name.id()] = parameter;
    longest_training_ = std::max(longest_training_, ++parameter->steps_held);
    if (event.has(TrainingEvent::kHasGradient)) {
      place_gradient(parameter, event);
      parameter->steps_at_gradient = steps_;
    }
    held_.push_back({parameter, event});
  } else if (event.kind == Stepped) {
    ++steps_;
    awaits_first_layer_ = true;
    // `keep` may have dropped the end of another optimizer's step.
    std::erase_if(held_,
                  [&](const SteppedParameter& held) { return held.seen.updater != event.updater; });
    events_.stepped(event, held_);
    held_.clear();
  } else if (event.kind == Graph) {
    is_graph_off_ =
        event.has(TrainingEvent::kGraphIsOff) && !event.has(TrainingEvent::kInCheckpoint);
    events_.grad_mode_changed(event);
  } else if (event.kind == Mode) {
    model_call_ = event;
  } else {
    const auto found = parameters_.find({event.tensor.storage, event.tensor.offset});
    Parameter* parameter = found != parameters_.end() ? found->second.get() : nullptr;
    if (parameter != nullptr && event.moved != 0) ++parameter->changes;
    events_.update_measured(event, parameter);
  }
}

Parameter* Training::parameter_of(const TensorInfo& tensor) const {
  if (const auto shard = tensor.role.empty() ? shard_named(tensor.parameter) : nullptr)
    return shard.get();
  const StorageSpan span = span_of(tensor);
  const auto entry = std::reverse_iterator(parameters_.upper_bound({span.storage, span.offset}));
  if (entry == parameters_.rend() || entry->first.first != span.storage) return nullptr;
  const StorageSpan& whole = entry->second->span;
  return span.offset < whole.offset + whole.elements ? entry->second.get() : nullptr;
}

const stats::Summary* Training::stats_of(const TensorInfo& tensor) const {
  return tensor.stats.summary ? &*tensor.stats.summary : values_.stats_of(span_of(tensor));
}

}  // namespace simple_trace::model
