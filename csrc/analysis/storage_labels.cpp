#include "analysis/storage_labels.h"

#include <algorithm>
#include <utility>

#include "analysis/call_inputs.h"
#include "analysis/nan_cause.h"
#include "sinks/value_text.h"

namespace simple_trace::analysis {
namespace {

using OriginKind = Origin::Kind;

constexpr size_t kMaxStorages = 200'000;

}  // namespace

Label StorageLabels::best(const Labels& labels) {
  return better(better(labels[kNan], labels[kPosInf]), labels[kNegInf]);
}

StorageLabels::Storage& StorageLabels::storage_of(const TensorInfo& tensor) {
  Storage& storage = storages_[tensor.storage];
  storage.trainable |= tensor.trainable;
  return storage;
}

void StorageLabels::forget_replaced(const Values& values) {
  for (const Value& value : values) {
    if (!is_followed(value) || !value.tensor.is_new) continue;
    if (const auto found = storages_.find(value.tensor.storage); found != storages_.end())
      found->second = {};
  }
}

StorageLabels::Labels StorageLabels::labels_of(const TensorInfo& tensor) const {
  const auto found = storages_.find(tensor.storage);
  Labels labels = found != storages_.end() ? found->second.labels : Labels{};
  for (size_t kind = 0; kind < kNonFiniteKinds && tensor.figures.summary; ++kind) {
    if (counts_of(*tensor.figures.summary)[kind] == 0) labels[kind] = nullptr;
  }
  return labels;
}

bool StorageLabels::is_trainable(const TensorInfo& tensor) const {
  const auto found = storages_.find(tensor.storage);
  return found != storages_.end() && found->second.trainable;
}

Exchange StorageLabels::next_exchange(int64_t step) const {
  return step == next_exchange_.step ? next_exchange_ : Exchange{step, 0};
}

StorageLabels::Labels StorageLabels::read(const Context& context, const TensorInfo& tensor) {
  if (tensor.storage == 0) return {};
  if (const auto& summary = tensor.figures.summary) {
    Storage& storage = storage_of(tensor);
    Label arrived;
    for (size_t kind = 0; kind < kNonFiniteKinds; ++kind) {
      if (counts_of(*summary)[kind] == 0) {
        if (tensor.fills_storage) storage.labels[kind] = nullptr;
      } else if (!storage.labels[kind]) {
        if (!arrived) arrived = arrival(context, tensor, storage);
        storage.labels[kind] = arrived;
      }
    }
    if (tensor.fills_storage) storage.summary = summary;
  }
  return labels_of(tensor);
}

Label StorageLabels::arrival(const Context& context, const TensorInfo& tensor, Storage& storage) {
  std::shared_ptr<Incoming> incoming = storage.incoming;
  // A backend may receive into a buffer of its own, and copy from there to where it was asked to.
  for (const Value& argument : context.call.arguments) {
    if (!incoming && is_followed(argument) && argument.tensor.written) {
      incoming = storage_of(argument.tensor).incoming;
    }
  }
  if (incoming && !incoming->own && !incoming->received) {
    incoming->received = make(OriginKind::Received, {incoming->call, nullptr}, tensor,
                              [&](Origin& origin) { origin.next_exchange = incoming->exchange; });
  }
  if (incoming) return incoming->own ? incoming->own : incoming->received;
  if (storage.allocated_by != nullptr) return allocation(storage, context.call, tensor);
  return make(looks_deliberate(tensor) ? OriginKind::Deliberate : OriginKind::Input, context,
              tensor,
              [&](Origin& origin) { origin.seen_arriving = context.call.op->is(Op::kBringsData); });
}

Label StorageLabels::allocation(const Storage& storage, const Call& user,
                                const TensorInfo& tensor) {
  Call call{.op = storage.allocated_by,
            .thread = user.thread,
            .index = storage.allocation_index,
            .where = storage.allocated_at};
  call.results.add(Value::Kind::Tensor).tensor = tensor;
  return make(OriginKind::Uninitialised, {call, nullptr}, tensor);
}

void StorageLabels::prepare(const Context& context) {
  for (const Value& argument : context.call.arguments) {
    if (is_read(context.call, argument) && argument.tensor.written) read(context, argument.tensor);
  }
}

void StorageLabels::propagate(const Context& context) {
  const Call& call = context.call;
  // Every op writes to some storage, so those that are forgotten here are soon known again.
  if (storages_.size() > kMaxStorages) {
    std::erase_if(storages_, [](const auto& entry) {
      return !entry.second.trainable && !best(entry.second.labels);
    });
    if (storages_.size() > kMaxStorages / 2) storages_.clear();
  }
  const bool arrives = call.op->is(Op::kBringsData);
  if (call.op->is(Op::kCollective | Op::kView | Op::kDelegates) && !arrives) return;
  // These may have got their figures only now. A custom op may write to an argument without
  // declaring it, which leaves the figures from its start out of date.
  for (const Value& argument : call.arguments) {
    if (is_followed(argument) && !argument.tensor.written && argument.tensor.has_figures() &&
        !storage_of(argument.tensor).was_written_inside(call))
      read(context, argument.tensor);
  }
  for (size_t position = 0; position < call.results.size(); ++position) {
    if (!is_followed(call.results[position])) continue;
    const TensorInfo& result = call.results[position].tensor;
    if (arrives) {
      storage_of(result) = {};  // torch.tensor() fills what it allocates through a pointer
      read(context, result);
    } else if (call.op->is(Op::kAllocation)) {
      if (!result.written) storage_of(result) = {.untouched = true};
      Storage& storage = storage_of(result);
      std::tie(storage.allocated_by, storage.allocation_index, storage.allocated_at) =
          std::tie(call.op, call.index, call.where);
    } else if (result.written || !is_among_arguments(call, result.storage)) {
      label_result(context, position);
    }
  }
}

void StorageLabels::label_result(const Context& context, size_t position) {
  const Call& call = context.call;
  const TensorInfo& result = call.results[position].tensor;
  const auto& summary = result.figures.summary;
  // The result of a custom op may have been labelled by an op inside it, and that of a wait by the
  // collective it waits for.
  if (const Storage& storage = storage_of(result); !call.op->is(Op::kTorchKernel) && summary) {
    const bool made_inside = storage.was_written_inside(call);
    const bool awaited = result.written && call.op->is(Op::kOverwrites) &&
                         (storage.incoming || call.arguments.size() == 1);
    if (awaited || (made_inside && (summary->all_finite() || best(labels_of(result))))) {
      read(context, result);
      return;
    }
  }

  Labels labels;
  if (summary && summary->all_finite()) {
    history_.add(call, summary->norm);
  } else if (summary) {
    labels = explain(context, position);
  }

  Storage& storage = storage_of(result);
  if (!result.written) {
    storage = {.trainable = result.trainable};
  } else if (result.fills_storage) {
    storage = {.trainable = storage.trainable};
  }
  storage.untouched = false;
  storage.writer = call.op;
  storage.written_by_thread = call.thread.tid;
  storage.written_at = call.index;
  storage.summary = result.fills_storage ? summary : std::nullopt;
  for (size_t kind = 0; kind < kNonFiniteKinds; ++kind) {
    storage.labels[kind] = better(storage.labels[kind], labels[kind]);
  }
}

StorageLabels::Labels StorageLabels::explain(const Context& context, size_t position) {
  const Call& call = context.call;
  const auto counts = counts_of(*call.results[position].tensor.figures.summary);
  Labels came_in;
  for (const Value* input : inputs_of(call, position)) {
    if (!is_read(call, *input)) continue;
    const Labels held = labels_of(input->tensor);
    for (size_t kind = 0; kind < kNonFiniteKinds; ++kind)
      came_in[kind] = better(came_in[kind], held[kind]);
  }
  const Label inf = better(came_in[kPosInf], came_in[kNegInf]);
  const bool masked = inf && inf->origin->kind == OriginKind::Deliberate;
  // Turning a mask into NaN is a fault of its own. So is doing it in backward to an Inf that the
  // forward pass got away with.
  const bool nan_is_new = masked || (inf && call.where.phase == Phase::Backward &&
                                     inf->origin->call.where.phase != Phase::Backward &&
                                     !listener_.was_reported(*inf->origin));
  const auto source_of = [&](size_t kind) -> Label {
    if (kind == kNan) return came_in[kNan] || nan_is_new ? came_in[kNan] : inf;
    // A mask that kept its sign does not explain the other sign beside it.
    if (masked && !came_in[kind] && counts[kPosInf] > 0 && counts[kNegInf] > 0) return nullptr;
    return inf ? better(came_in[kind], inf) : came_in[kNan];
  };

  Labels labels;
  Label made;
  for (size_t kind = 0; kind < kNonFiniteKinds; ++kind) {
    if (counts[kind] == 0) continue;
    const Label source = source_of(kind);
    if (!source && !made) made = fresh(context, position, inf != nullptr);
    labels[kind] = source ? extended(source, call, source != came_in[kind]) : made;
  }
  return labels;
}

Label StorageLabels::fresh(const Context& context, size_t position, bool inf_came_in) {
  const TensorInfo& result = context.call.results[position].tensor;
  // The origin keeps each input with the best figures known for it.
  Call call = context.call;
  const std::vector<const Value*> inputs = inputs_of(call, position);
  const Op* first_maker = nullptr;
  const TensorInfo* untouched = nullptr;
  for (const Value* input : inputs) {
    if (!is_read(call, *input)) continue;
    const Storage& storage = storage_of(input->tensor);
    if (storage.untouched) untouched = &input->tensor;
    if (input == inputs.front()) first_maker = storage.writer;
    auto& summary = call.arguments[input - call.arguments.begin()].tensor.figures.summary;
    if (!summary && input->tensor.fills_storage) summary = storage.summary;
  }
  Cause cause = find_cause(*call.op, inputs, result, inf_came_in, first_maker);
  // Stale memory is often finite, but huge.
  if (cause.overflow && untouched != nullptr)
    return allocation(storage_of(*untouched), call, *untouched);
  return make(cause.deliberate ? OriginKind::Deliberate : OriginKind::Computed,
              {call, context.outermost}, result, [&](Origin& origin) {
                origin.cause = std::move(cause.text);
                origin.overflow = cause.overflow;
                origin.growth = history_.growth_before(call);
              });
}

Label StorageLabels::exchange(const Context& context) {
  const Call& call = context.call;
  Label sent;
  for (const Value& argument : call.arguments) {
    if (is_read(call, argument)) sent = better(sent, best(read(context, argument.tensor)));
  }
  // Ranks that only receive a broadcast pass whatever their buffer held.
  const bool stale = sent && sent->origin->kind == OriginKind::Uninitialised &&
                     call.op->name_without_overload() == "c10d::broadcast_";
  if (stale) sent = nullptr;
  next_exchange_ = next_exchange(call.where.step);
  const Call head{.op = call.op,
                  .thread = call.thread,
                  .index = call.index,
                  .depth = call.depth,
                  .time_ns = call.time_ns,
                  .where = call.where};
  const auto incoming = std::make_shared<Incoming>(
      Incoming{head, next_exchange_, sent ? extended(sent, call, false) : nullptr, nullptr});
  ++next_exchange_.ordinal;
  for (const Value& argument : call.arguments) {
    if (!is_followed(argument) || !argument.tensor.written) continue;
    Storage& storage = storage_of(argument.tensor);
    if (argument.tensor.fills_storage) storage = {.trainable = storage.trainable};
    storage.untouched = false;
    storage.incoming = incoming;
  }
  return sent;
}

Label StorageLabels::make(OriginKind kind, const Context& context, const TensorInfo& shown,
                          const std::function<void(Origin&)>& complete) {
  auto origin = std::make_shared<Origin>();
  origin->kind = kind;
  origin->call = context.call;
  if (context.outermost != nullptr) origin->outermost = *context.outermost;
  append_tensor(origin->shown, shown, {.summary = true});
  origin->serial = ++origins_;
  origin->next_exchange = next_exchange(context.call.where.step);
  if (complete) complete(*origin);
  listener_.on_origin(*origin);
  return std::make_shared<Trail>(Trail{std::move(origin)});
}

}  // namespace simple_trace::analysis
