#include "rules/nan/taint_tracker.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "model/operands.h"
#include "report/value_text.h"
#include "rules/nan/followed_call.h"
#include "stats/moments.h"

namespace simple_trace::rules::nan {
namespace {

using OriginKind = Origin::Kind;

constexpr size_t kMaxStorages = 2 * TaintTracker::kMostTainted;
constexpr size_t kMostStoragesSearched = 20'000;
constexpr size_t kMostRemembered = 16;
constexpr size_t kMaxFilledSites = 10'000;
constexpr double kLargestFloat16 = 65504;

bool is_long(const Call& call) {
  constexpr size_t kMostValuesCopied = 100;
  return call.arguments.size() > kMostValuesCopied;
}

// Whether `now`, which is all of a tensor or a part, holds values that `before` did not.
bool has_new_values(const stats::Summary& before, const stats::Summary& now, bool whole) {
  if (now.min < before.min || now.max > before.max) return true;
  const bool had_no_finite = std::isnan(before.min) && !before.uncounted;
  if (had_no_finite && !std::isnan(now.min)) return true;
  if (whole && (now.min > before.min || now.max < before.max)) return true;
  for (size_t kind = 0; kind < kNonFiniteKinds; ++kind) {
    const int64_t had = counts_of(before)[kind];
    const int64_t has = counts_of(now)[kind];
    const bool more = before.uncounted ? has > 0 && !may_hold(before, kind) : has > had;
    const bool fewer = now.uncounted ? had > 0 && !may_hold(now, kind) : has < had;
    if (more || (whole && fewer)) return true;
  }
  return false;
}

// Whether it is a copy from a device that has not arrived yet. It will have its source's values.
bool is_unfinished_copy(const Call& call, const TensorInfo& result) {
  return !result.stats.summary && result.device.text() == "cpu" && call.op->has(Fact::Copies);
}

bool is_unread_sparse(const TensorInfo& tensor) {
  return is_sparse(tensor) && !tensor.stats.summary;
}

bool is_copy(const Op& op) {
  return op.has(Fact::Copies, Fact::Clones);
}

bool is_whole(const TensorInfo& tensor) {
  return tensor.fills_storage && tensor.strides.empty();
}

// Where cat or stack has put one of its inputs.
std::optional<Region> place_in_join(const Call& call, const Value& input,
                                    const TensorInfo& result) {
  if (!call.op->has(Fact::Joins) || !is_whole(result)) return std::nullopt;
  const auto dim = std::ranges::find(call.arguments, Value::Kind::Int, &Value::kind);
  const auto rank = std::ssize(result.shape);
  if (dim == call.arguments.end() || dim->integer < -rank || dim->integer >= rank)
    return std::nullopt;
  const size_t axis = (dim->integer + rank) % rank;
  Region region = region_of(result);
  for (const Value& part : std::span(call.arguments.begin(), &input + 1)) {
    if (part.kind != Value::Kind::Tensor) continue;
    const std::vector<int64_t>& shape = part.tensor.shape;
    const int64_t size = std::ssize(shape) == rank    ? shape[axis]
                         : part.tensor.elements() > 0 ? 1
                                                      : 0;
    region.shape[axis] = size;
    if (&part != &input)
      region.offset =
          static_cast<int64_t>(region.offset + static_cast<uint64_t>(size) * region.strides[axis]);
  }
  return region;
}

// As in `best = -torch.tensor(inf)`, which makes one placeholder from another.
bool negates_placeholder(const Op& op, const TensorInfo& result, const Origin& origin,
                         int64_t count) {
  return op.has(Fact::Negates) && origin.kind == OriginKind::Deliberate &&
         origin.elements == result.elements() && origin.elements == static_cast<double>(count);
}

std::vector<Taint> masks_in(const Taint& inf) {
  std::vector<Taint> masks;
  for_each_share(inf, [&](const Taint& share) {
    if (share->origin->kind == OriginKind::Deliberate) masks.push_back(share);
  });
  return masks;
}

}  // namespace

Taint TaintTracker::best(const Taints& taints) {
  return better(better(taints[kNan], taints[kPosInf]), taints[kNegInf]);
}

TaintTracker::Storage& TaintTracker::storage_of(const TensorInfo& tensor) {
  Storage& storage = storages_[tensor];
  storage.trainable |= tensor.trainable;
  return storage;
}

std::shared_ptr<Call> TaintTracker::copy_of(const Call& call) {
  if (!is_long(call)) return std::make_shared<Call>(call);
  if (!copy_) copy_ = std::make_shared<Call>(call);
  return copy_;
}

void TaintTracker::drop_least_useful() {
  has_forgotten_ = true;
  auto& all = storages_.all();
  // Every op writes to some storage, so the finite ones are soon known again.
  std::erase_if(
      all, [](const auto& entry) { return !entry.second.trainable && !best(entry.second.taints); });
  if (all.size() <= kMostTainted) return;
  has_forgotten_taints_ = true;
  std::vector<std::pair<Taint, uint64_t>> tainted;
  tainted.reserve(all.size());
  for (const auto& [id, storage] : all) tainted.emplace_back(best(storage.taints), id);
  std::ranges::nth_element(
      tainted, tainted.begin() + kMostTainted,
      [](const auto& a, const auto& b) { return a.first && better(b.first, a.first) != b.first; });
  for (const auto& [taint, id] : std::span(tainted).subspan(kMostTainted)) all.erase(id);
}

TaintTracker::Taints TaintTracker::taints_of_storage(const TensorInfo& tensor) const {
  const Storage* storage = storages_.find(tensor.storage);
  return storage != nullptr ? storage->taints : Taints{};
}

TaintTracker::Taints TaintTracker::taints_of(const TensorInfo& tensor) const {
  Taints taints = taints_of_storage(tensor);
  for (size_t kind = 0; kind < kNonFiniteKinds && tensor.stats.summary; ++kind) {
    if (!may_hold(*tensor.stats.summary, kind)) taints[kind] = nullptr;
  }
  for (size_t kind = 0; kind < kNonFiniteKinds; ++kind) {
    if (taints[kind] && !taints[kind]->shares.empty()) [[unlikely]]
      taints[kind] = taint_in_view(taints[kind], tensor, kind);
  }
  return taints;
}

std::optional<stats::Summary> TaintTracker::summary_of_storage(const TensorInfo& tensor) const {
  const Storage* storage = storages_.find(tensor.storage);
  return storage != nullptr ? storage->summary : std::nullopt;
}

bool TaintTracker::is_trainable(const TensorInfo& tensor) const {
  const Storage* storage = storages_.find(tensor.storage);
  return storage != nullptr && storage->trainable;
}

bool TaintTracker::is_untouched(const TensorInfo& tensor) const {
  const Storage* storage = storages_.find(tensor.storage);
  return storage != nullptr && storage->untouched;
}

TaintTracker::Taints TaintTracker::read(const Context& context, const TensorInfo& tensor) {
  if (tensor.storage == 0) return {};
  if (const auto& summary = tensor.stats.summary) {
    Storage& storage = storage_of(tensor);
    if (storage.allocated.op != nullptr && was_filled_outside(storage, tensor)) {
      storage.allocated = {};
      if (std::exchange(storage.untouched, false)) storage.taints = {};
    }
    Taint arrived;
    for (size_t kind = 0; kind < kNonFiniteKinds; ++kind) {
      if (!may_hold(*summary, kind)) {
        if (tensor.fills_storage) storage.taints[kind] = nullptr;
      } else if (!storage.taints[kind] && counts_of(*summary)[kind] == 0) {
        storage.taints[kind] = storage.taints[kNan];  // hidden by the NaN, if it is there
      } else if (!storage.taints[kind]) {
        if (!arrived) arrived = arrival(context, tensor, storage);
        storage.taints[kind] = arrived;
      }
    }
    if (tensor.fills_storage) {
      storage.summary = summary;
      storage.last_seen = position_of(context.call);
    }
  }
  return taints_of(tensor);
}

Taint TaintTracker::arrival(const Context& context, const TensorInfo& tensor, Storage& storage) {
  std::shared_ptr<Incoming> incoming = storage.incoming;
  // A backend may receive into a buffer of its own, and copy from there to where it was asked to.
  for (const Value& argument : context.call.arguments) {
    if (incoming || !has_run_collective_) break;
    if (model::has_storage(argument) && argument.tensor.written)
      incoming = storage_of(argument.tensor).incoming;
  }
  if (incoming && !incoming->own && !incoming->received) {
    incoming->received =
        make(OriginKind::Received, {incoming->call, nullptr}, tensor,
             [&](Origin& origin) { origin.next_collective = incoming->collective; });
  }
  if (incoming) return incoming->own ? incoming->own : incoming->received;
  if (const Taint unseen = best(of_stopped_op_); unseen && storage.last_seen.op == nullptr)
    return extended(unseen, context.call, /*changes_kind=*/false);
  if (const auto values = sparse_values_.extract(tensor.storage)) return values.mapped();
  if (storage.allocated.op != nullptr) return allocation(storage.allocated, context.call, tensor);
  if (storage.last_seen.op != nullptr && !is_sparse(tensor))
    return written_outside(context, tensor, storage);
  const Context first = storage.brought ? Context{*storage.brought, nullptr} : context;
  return make(looks_deliberate(tensor) ? OriginKind::Deliberate : OriginKind::Input, first, tensor,
              [&](Origin& origin) {
                origin.seen_arriving = first.call.op->is(Op::kBringsData);
                origin.may_be_forgotten = has_forgotten_ && !origin.seen_arriving;
                if (origin.seen_arriving) return;
                origin.replay = replay_since({}, tensor);
                origin.arrived = tensor;
                if (origin.kind == OriginKind::Input) origin.held = held_values();
              });
}

std::vector<TaintedStorage> TaintTracker::held_values() {
  std::vector<TaintedStorage> held;
  if (storages_.all().size() > kMostStoragesSearched) return held;
  for (const auto& [number, storage] : storages_.all()) {
    // Leaving out other arrivals keeps origins from forming a chain that is never freed.
    if (Taint taint = best(storage.taints);
        taint && !taint->origin->arrived && taint->shares.empty() && taint->origin->masks.empty())
      held.push_back({number, storage.summary, std::move(taint)});
  }
  std::ranges::sort(held, {}, [](const TaintedStorage& one) { return one.taint->origin->serial; });
  held.resize(std::min(held.size(), kMostRemembered));
  held.shrink_to_fit();
  return held;
}

Taint TaintTracker::written_outside(const Context& context, const TensorInfo& tensor,
                                    const Storage& storage) {
  // A single NaN that a kernel writes is a loss, not a placeholder.
  const bool is_mask =
      tensor.stats.summary->nan == 0 && !tensor.shape.empty() && looks_deliberate(tensor);
  return make(
      is_mask ? OriginKind::Deliberate : OriginKind::Input, context, tensor, [&](Origin& origin) {
        origin.written_after = storage.last_seen.call_on(context.call.thread);
        origin.replay = replay_since(storage.last_seen, tensor);
        origin.ambiguous = storage.last_seen.op->is(Op::kAllocation) && storage.as_allocated &&
                           !storage.as_allocated->stats.unwritten->all_finite();
      });
}

bool TaintTracker::was_filled_outside(const Storage& storage, const TensorInfo& tensor) {
  const CallPosition& allocated = storage.allocated;
  const std::tuple site{allocated.op, allocated.where.site, allocated.where.phase};
  // The allocator may return the block that still holds the same kernel's last results, in which
  // case the new write changes nothing that we can see.
  if (storage.untouched && filled_outside_.contains(site)) return true;
  if (!storage.as_allocated || storage.as_allocated->dtype != tensor.dtype) return false;
  const stats::Summary& before = *storage.as_allocated->stats.unwritten;
  const stats::Summary& now = *tensor.stats.summary;
  if (!storage.untouched) {
    // Ops have written parts, so only values that none of them made are evidence.
    return storage.last_seen.op != nullptr && before.all_finite() && !now.all_finite() &&
           !best(storage.taints);
  }
  if (!has_new_values(before, now, tensor.fills_storage)) return false;
  if (!allocated.where.site->file.empty() && filled_outside_.size() < kMaxFilledSites)
    filled_outside_.insert(site);
  return true;
}

std::optional<Call> TaintTracker::replay_since(const CallPosition& moment,
                                               const TensorInfo& tensor) const {
  const bool replayed = moment.replays != replays_ && tensor.device.text() != "cpu";
  return replayed ? std::optional(last_replay_) : std::nullopt;
}

TaintTracker::CallPosition TaintTracker::garbage_in(const Call& call, size_t result) const {
  for (const Value* input : model::inputs_of(call, result)) {
    const Storage* storage =
        model::is_input(call, *input) ? storages_.find(input->tensor.storage) : nullptr;
    if (storage != nullptr && storage->untouched) return storage->allocated;
    if (storage != nullptr && storage->garbage_of.op != nullptr) return storage->garbage_of;
  }
  return {};
}

Taint TaintTracker::allocation(const CallPosition& allocated, const Call& user,
                               const TensorInfo& tensor) {
  Call call = allocated.call_on(user.thread);
  call.results.add(Value::Kind::Tensor).tensor = tensor;
  return make(OriginKind::Uninitialised, {call, nullptr}, tensor, [&](Origin& origin) {
    const auto& as_allocated = storage_of(tensor).as_allocated;
    origin.ambiguous = !as_allocated || as_allocated->stats.unwritten->uncounted;
  });
}

void TaintTracker::note_sparse_values(const Call& call) {
  const TensorInfo* source = model::tensor_in(call.arguments, 0);
  const TensorInfo* values = model::tensor_in(call.results, 0);
  if (source == nullptr || !is_sparse(*source) || values == nullptr) return;
  if (sparse_values_.size() == kMostRemembered) sparse_values_.clear();
  if (Taint taint = best(taints_of(*source))) sparse_values_[values->storage] = std::move(taint);
}

void TaintTracker::note_unfollowed_write(const Values& results) {
  for (const Value& result : results) {
    if (!model::has_storage(result) || !result.tensor.written) continue;
    Storage& storage = storage_of(result.tensor);
    storage.last_seen = {};
    storage.as_allocated = nullptr;
  }
}

void TaintTracker::prepare(const Context& context) {
  for (const Value& argument : context.call.arguments) {
    if (model::is_input_with_storage(context.call, argument) && argument.tensor.written)
      read(context, argument.tensor);
  }
}

void TaintTracker::propagate(const Context& context) {
  const Call& call = context.call;
  if (storages_.all().size() > kMaxStorages) drop_least_useful();
  if (call.op->is(Op::kReplay)) {
    ++replays_;
    last_replay_ = call.head();
  }
  if (call.where.phase == Phase::Forward || call.where.phase == Phase::Optimizer)
    of_stopped_op_ = {};
  const bool arrives = call.op->is(Op::kBringsData);
  if (call.op->is(Op::kCollective)) return end_collective(call);
  metrics_.add(call);
  if (call.op->is(Op::kView)) note_sparse_values(call);
  if (call.op->is(Op::kView | Op::kDelegates) && !arrives) return;
  const bool computes = call.where.phase != Phase::Backward && !is_copy(*call.op);
  // The inputs may have got their statistics only now. Skip those that a custom op has written to
  // without declaring it, because their statistics from its start are out of date.
  for (const Value& argument : call.arguments) {
    if (!model::has_storage(argument)) continue;
    if (!argument.tensor.written && argument.tensor.has_stats() &&
        !storage_of(argument.tensor).was_written_inside(call))
      read(context, argument.tensor);
    if (Storage* storage = computes && has_only_saved_ ? storages_.find(argument) : nullptr)
      storage->is_only_saved = false;
  }
  if (call.was_stopped_by_checkpoint()) return note_stopped_recomputation(call);
  const model::ArgumentStorages arguments(call);
  for (size_t position = 0; position < call.results.size(); ++position) {
    if (!model::has_storage(call.results[position])) continue;
    const TensorInfo& result = call.results[position].tensor;
    if (arrives) {
      storage_of(result) = {};  // torch.tensor() fills what it allocates through a pointer
      if (!result.stats.summary) storage_of(result).brought = std::make_shared<Call>(call);
      read(context, result);
    } else if (call.op->is(Op::kAllocation)) {
      if (!result.written) storage_of(result) = {.untouched = true};
      Storage& storage = storage_of(result);
      storage.allocated = position_of(call);
      if (!result.written) storage.last_seen = storage.allocated;
      storage.as_allocated =
          result.stats.unwritten ? std::make_shared<TensorInfo>(result) : nullptr;
    } else if (result.written || !arguments.contains(result.storage)) {
      taint_result(context, position);
    }
  }
}

void TaintTracker::note_stopped_recomputation(const Call& call) {
  of_stopped_op_ = taints_of_inputs(call, 0);
  if (const Taint made = forward_origins_.repeated_by(call)) of_stopped_op_ = {made};
}

void TaintTracker::taint_result(const Context& context, size_t position) {
  const Call& call = context.call;
  const TensorInfo& result = call.results[position].tensor;
  const auto& summary = result.stats.summary;
  // A custom op's result may already be tainted by an op inside it, and a wait's result by its
  // collective.
  if (const Storage& storage = storage_of(result); !call.op->is(Op::kTorchKernel)) {
    const bool made_inside = storage.was_written_inside(call);
    if (!summary && (made_inside || storage.incoming)) return;  // it is still being filled
    const bool awaited = result.written && call.op->is(Op::kOverwrites) &&
                         (storage.incoming || call.arguments.size() == 1);
    if (summary &&
        (awaited || (made_inside && (summary->all_finite() || best(taints_of(result)))))) {
      read(context, result);
      return;
    }
  }

  Taints taints;
  if (summary && summary->all_finite()) {
    history_.add(call, summary->norm);
  } else if (const Taint garbage = summary ? unwritten_end(context, position) : nullptr) {
    for (size_t kind = 0; kind < kNonFiniteKinds; ++kind)
      taints[kind] = may_hold(*summary, kind) ? garbage : nullptr;
  } else if (summary) {
    taints = explain(context, position);
  } else if (is_unfinished_copy(call, result) || is_sparse(result)) {
    taints = taints_of_inputs(call, position);
    for (Taint& taint : taints) taint = taint ? extended(taint, call, false) : nullptr;
  }

  const bool is_saved = (taints[kPosInf] || taints[kNegInf]) && is_only_saved(call);
  has_only_saved_ |= is_saved;
  // A cast that was not read vouches for no more than its source did.
  const CallPosition seen = summary && summary->is_inferred
                                ? storage_of(call.arguments[0].tensor).last_seen
                                : position_of(call);
  const bool is_huge = summary && stats::largest_magnitude(*summary) > kLargestFloat16;
  const CallPosition garbage_of = is_huge ? garbage_in(call, position) : CallPosition{};
  Storage& storage = storage_of(result);
  if (!result.written) {
    storage = {.trainable = result.trainable};
  } else if (result.fills_storage) {
    storage = {.trainable = storage.trainable};
  }
  // A captured op writes when its graph is replayed, which is then outside the dispatcher.
  const bool accounted = (summary || result.stats.gap == stats::Gap::Captured) &&
                         (result.fills_storage || storage.last_seen.op != nullptr);
  storage.last_seen = accounted ? seen : CallPosition{};
  storage.is_only_saved = is_saved;
  storage.untouched = false;
  storage.garbage_of = garbage_of;
  storage.writer = call.op;
  storage.written_by_thread = call.thread.tid;
  storage.written_at = call.index;
  add_to_storage(storage, result, taints);
  storage.summary = result.fills_storage ? summary : std::nullopt;
}

Taint TaintTracker::unwritten_end(const Context& context, size_t position) {
  const TensorInfo& result = context.call.results[position].tensor;
  const auto end = model::unwritten_end_of(context.call, position, [&](const TensorInfo& offsets) {
    const auto summary = summary_of_storage(offsets);
    return summary ? summary->max : NAN;
  });
  const stats::Box* box = result.box();
  if (!end || (box != nullptr && (*box)[end->dimension].first < end->first)) return nullptr;
  // With no box to say where they are, any such values that came in are the likelier cause.
  if (box == nullptr && best(taints_of_inputs(context.call, position))) return nullptr;
  return make(OriginKind::Uninitialised, context, result, [&](Origin& origin) {
    origin.is_past_last_offset = true;
    origin.cause = fmt::format(
        "the op writes nothing past its last offset, which is {} in dimension {}, {}", end->first,
        end->dimension,
        box != nullptr ? "and the program used that part" : "though it may have overflowed too");
  });
}

bool TaintTracker::is_only_saved(const Call& call) const {
  if (is_copy(*call.op)) {
    return std::ranges::any_of(call.arguments, [&](const Value& argument) {
      const Storage* source = storages_.find(argument.tensor.storage);
      return source != nullptr && source->is_only_saved && !argument.tensor.written;
    });
  }
  return call.where.phase != Phase::Backward && !call.op->has(Fact::ByItem) &&
         std::ranges::count_if(call.results, model::has_storage) > 1;
}

TaintTracker::Taints TaintTracker::taints_taken(const Call& call, const TensorInfo& input) const {
  Taints taints = taints_of(input);
  if (!best(taints)) [[likely]]
    return taints;
  if (call.where.phase == Phase::Backward && !is_copy(*call.op) &&
      storages_.find(input.storage)->is_only_saved)
    taints[kPosInf] = taints[kNegInf] = nullptr;
  for (Taint& taint : taints) {
    if (taint && taint->origin->is_past_last_offset && call.op->has(Fact::StopsAtLastOffset))
      taint = nullptr;
  }
  return taints;
}

void TaintTracker::add_to_storage(Storage& storage, const TensorInfo& result,
                                  const Taints& taints) {
  for (size_t kind = 0; kind < kNonFiniteKinds; ++kind) {
    if (!taints[kind]) continue;
    if (!storage.taints[kind]) {
      storage.taints[kind] = taints[kind];
      continue;
    }
    // The op has written to a part, and the rest keeps its origins.
    Mixture mixture;
    mixture.add(storage.taints[kind], 0);
    mixture.add(taints[kind], count_in(result.stats.summary, kind));
    const bool is_scattered = result.stats.summary && result.stats.summary->is_partial;
    if (taints[kind]->shares.empty() && !is_scattered)
      mixture.shares.back().region = region_of(result);
    storage.taints[kind] = mixture.taint();
  }
}

Taint TaintTracker::blend(const Call& call, size_t position, size_t kind,
                          const std::function<Taint()>& of_new_values) {
  const Op& op = *call.op;
  const TensorInfo& result = call.results[position].tensor;
  const bool is_pointwise = op.is(Op::kPointwise) && !result.dtype.text().starts_with("complex");
  const std::vector<const Value*> inputs = model::inputs_of(call, position);
  const int64_t count = count_in(result.stats.summary, kind);
  Mixture mixture;
  double came_in = 0;
  bool is_counted = count > 0;
  bool is_spread = false;
  for (const Value* input : inputs) {
    const TensorInfo& tensor = input->tensor;
    const Taint taint =
        model::is_input_with_storage(call, *input) ? taints_taken(call, tensor)[kind] : nullptr;
    if (!taint) continue;
    const bool was_read = tensor.stats.summary || !tensor.fills_storage;
    const int64_t held =
        count_in(was_read ? tensor.stats.summary : summary_of_storage(tensor), kind);
    const double copies = is_pointwise ? std::max(1.0, result.elements() / tensor.elements()) : 1;
    is_counted &= held > 0;
    is_spread |= copies > 1;
    came_in += static_cast<double>(held) * copies;
    const size_t first = mixture.shares.size();
    mixture.add(taint, held);
    const bool stays =
        is_pointwise && is_whole(tensor) && is_whole(result) && tensor.shape == result.shape;
    for (Share& share : std::span(mixture.shares).subspan(first)) {
      share.taint = extended(share.taint, call, /*changes_kind=*/false);
      if (copies > 1) share.count = 0;
      if (!stays)
        share.region = taint->shares.empty() ? place_in_join(call, *input, result) : std::nullopt;
    }
  }
  const bool fills = fills_in_non_finite(op, inputs);
  // An op that turns some Inf into more of them has only let a fault grow.
  const bool may_make_more = fills || (is_pointwise && kind == kNan);
  if (may_make_more && is_counted && static_cast<double>(count) > came_in) {
    mixture.add(of_new_values(), count - std::llround(came_in));
  } else if (op.has(Fact::Selects)) {
    if (is_counted && !is_spread && static_cast<double>(count) < came_in) mixture.keep(count);
  } else if (mixture.shares.size() > 1) {
    mixture.rescale(count);
  }
  return mixture.taint();
}

TaintTracker::Taints TaintTracker::taints_of_inputs(const Call& call, size_t result) const {
  Taints came_in;
  for (const Value* input : model::inputs_of(call, result)) {
    if (!model::is_input_with_storage(call, *input)) continue;
    const Taints held = taints_taken(call, input->tensor);
    for (size_t kind = 0; kind < kNonFiniteKinds; ++kind)
      came_in[kind] = better(came_in[kind], held[kind]);
  }
  return came_in;
}

TaintTracker::Taints TaintTracker::explain(const Context& context, size_t position) {
  const Call& call = context.call;
  const stats::Summary& summary = *call.results[position].tensor.stats.summary;
  const auto counts = counts_of(summary);
  const Taints came_in = taints_of_inputs(call, position);
  const Taint inf = better(came_in[kPosInf], came_in[kNegInf]);
  const bool masked = inf && inf->origin->kind == OriginKind::Deliberate;
  // A NaN that is computed from a mask has this op as its origin. So does a NaN that backward
  // computes from an Inf that did no harm in the forward pass.
  const bool nan_is_new = masked || (inf && call.where.phase == Phase::Backward &&
                                     inf->origin->call.where.phase != Phase::Backward &&
                                     !listener_.did_harm(*inf->origin));
  const auto source_of = [&](size_t kind) -> Taint {
    if (kind == kNan) return came_in[kNan] || nan_is_new ? came_in[kNan] : inf;
    // A mask gives attention's gradients zeros, so an Inf among them has overflowed.
    if (masked && call.op->has(Fact::Attention) && call.where.phase == Phase::Backward)
      return nullptr;
    // If the result has both signs of Inf, a mask explains only its own sign.
    if (masked && !came_in[kind] && counts[kPosInf] > 0 && counts[kNegInf] > 0) return nullptr;
    return inf ? better(came_in[kind], inf) : came_in[kNan];
  };

  Taints taints;
  Taint made;
  for (size_t kind = 0; kind < kNonFiniteKinds; ++kind) {
    if (counts[kind] == 0) {
      if (may_hold(summary, kind)) taints[kind] = came_in[kind] ? came_in[kind] : taints[kNan];
      continue;
    }
    const auto made_here = [&] {
      return made ? made : made = fresh(context, position, inf, model::item_of(call, position));
    };
    const Taint source = source_of(kind);
    if (source && source == came_in[kind]) {
      taints[kind] = blend(call, position, kind, [&] {
        return kind == kNan && inf && !nan_is_new ? extended(inf, call, true) : made_here();
      });
    } else {
      taints[kind] = source ? extended(source, call,
                                       !negates_placeholder(*call.op, call.results[position].tensor,
                                                            *source->origin, counts[kind]))
                            : made_here();
    }
  }
  return taints;
}

Taint TaintTracker::fresh(const Context& context, size_t position, const Taint& inf,
                          std::optional<Item> item) {
  if (context.call.where.phase == Phase::Recompute) {
    if (Taint forward = forward_origins_.repeated_by(context.call)) return forward;
  }
  const bool inf_came_in = inf != nullptr;
  // If the origins in a thousand parameters each kept the whole call, memory would grow
  // quadratically.
  if (item && is_long(context.call)) {
    Call alone;
    model::select_item(context.call, *item, alone);
    alone.results.clear();
    alone.results.add(Value::Kind::List, context.call.results[position - item->index - 1].name)
        .integer = 1;
    alone.results.add(Value::Kind::None) = context.call.results[position];
    if (!is_long(alone)) return fresh({alone, context.outermost}, 1, inf, item);
  }
  const TensorInfo& result = context.call.results[position].tensor;
  // The origin keeps each input with the best statistics known for it.
  const std::shared_ptr<Call> copy = copy_of(context.call);
  Call& call = *copy;
  const std::vector<const Value*> inputs = model::inputs_of(call, position);
  // An input that the op changed in place cannot be read again, so its statistics may be out of
  // date.
  const bool stale =
      !inputs.empty() && model::is_input_with_storage(call, *inputs[0]) &&
      inputs[0]->tensor.written &&
      !context.call.arguments[inputs[0] - call.arguments.begin()].tensor.stats.summary;
  const Op* first_maker = nullptr;
  bool has_unread_sparse = false;
  bool has_unseen_input = false;  // as when `keep=` has dropped the beginning of this call
  for (const Value* input : inputs) {
    if (!model::is_input_with_storage(call, *input)) continue;
    const Storage& storage = storage_of(input->tensor);
    has_unread_sparse |= is_unread_sparse(input->tensor);
    if (input == inputs.front()) first_maker = storage.writer;
    auto& summary = call.arguments[input - call.arguments.begin()].tensor.stats.summary;
    if (!summary && input->tensor.fills_storage) summary = storage.summary;
    has_unseen_input |= !summary && storage.last_seen.op == nullptr && storage.writer == nullptr &&
                        input->tensor.elements() > 0;
  }
  if (stale && !inf_came_in && must_stay_finite(*call.op, inputs, result)) {
    const Storage& storage = storage_of(inputs[0]->tensor);
    if (storage.last_seen.op != nullptr) return written_outside(context, result, storage);
  }
  Cause cause = find_cause(*call.op, inputs, result, inf_came_in, first_maker);
  has_unread_sparse &= !cause.deliberate;
  if (has_unread_sparse) cause = {};
  // Uninitialised memory is often finite but huge, and then it is the likely cause.
  if (const CallPosition garbage = garbage_in(call, position);
      !cause.deliberate && garbage.op != nullptr)
    return allocation(garbage, call, result);
  Taint made = make(cause.deliberate ? OriginKind::Deliberate : OriginKind::Computed,
                    {call, context.outermost}, result, [&](Origin& origin) {
                      origin.whole_call = copy;
                      origin.item = item;
                      origin.seen_arriving = !has_unseen_input;
                      origin.is_metric = metrics_.is_metric(call, position, cause);
                      origin.may_be_from_sparse = has_unread_sparse;
                      origin.is_exact = cause.is_exact;
                      origin.was_tested = context.outermost != nullptr &&
                                          context.outermost->op->has(Fact::SkipsNan);
                      if (inf && !cause.deliberate) origin.masks = masks_in(inf);
                      origin.cause = std::move(cause.text);
                      origin.overflow = cause.overflow;
                      origin.growth = history_.growth_before(call);
                    });
  if (call.where.phase == Phase::Forward) forward_origins_.add(made);
  return made;
}

Taint TaintTracker::begin_collective(const Context& context) {
  const Call& call = context.call;
  has_run_collective_ = true;
  Taint sent;
  for (const Value& argument : call.arguments) {
    if (model::is_input_with_storage(call, argument))
      sent = better(sent, best(read(context, argument.tensor)));
  }
  // A rank that only receives a broadcast passes in a buffer with any contents, which it does not
  // send.
  const bool stale =
      sent && sent->origin->kind == OriginKind::Uninitialised && call.op->has(Fact::Broadcasts);
  if (stale) sent = nullptr;
  const auto incoming =
      std::make_shared<Incoming>(Incoming{call.head(), run_.next_collective(call.where.step),
                                          sent ? extended(sent, call, false) : nullptr, nullptr});
  for (const Value& argument : call.arguments) {
    if (!model::has_storage(argument) || !argument.tensor.written) continue;
    Storage& storage = storage_of(argument.tensor);
    if (argument.tensor.fills_storage) storage = {.trainable = storage.trainable};
    storage.untouched = false;
    storage.last_seen = {};
    storage.incoming = incoming;
  }
  if (call.op->has(Fact::SymmetricMemoryOp)) running_collectives_[call.thread.tid] = incoming;
  return sent;
}

// Those of c10d fill their arguments, but these may return new tensors.
void TaintTracker::end_collective(const Call& call) {
  const auto running = running_collectives_.extract(call.thread.tid);
  if (!running) return;
  const model::ArgumentStorages arguments(call);
  for (const Value& result : call.results) {
    if (model::has_storage(result) && !arguments.contains(result.tensor.storage))
      storage_of(result.tensor) = {.incoming = running.mapped()};
  }
}

Taint TaintTracker::make(OriginKind kind, const Context& context, const TensorInfo& tensor,
                         const std::function<void(Origin&)>& complete) {
  auto origin = std::make_shared<Origin>();
  origin->kind = kind;
  origin->call = context.call.head();
  if (context.outermost != nullptr) origin->outermost = *context.outermost;
  append_tensor(origin->tensor_text, tensor, {.summary = true});
  origin->elements = tensor.elements();
  origin->recording = run_.process.path;
  origin->is_in_trimmed = run_.process.is_trimmed;
  origin->serial = ++origins_;
  has_unintended_origin_ |= kind != OriginKind::Deliberate;
  origin->next_collective = run_.next_collective(context.call.where.step);
  if (complete) complete(*origin);
  if (!origin->whole_call) {
    auto call = std::make_shared<Call>(is_long(context.call) ? origin->call : context.call);
    if (is_long(context.call)) call->arguments.add(Value::Kind::Tensor).tensor = tensor;
    origin->whole_call = std::move(call);
  }
  listener_.on_origin(origin);
  return std::make_shared<TaintPath>(TaintPath{std::move(origin)});
}

}  // namespace simple_trace::rules::nan
