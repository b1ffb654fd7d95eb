#include "model/known_values.h"

#include <algorithm>
#include <bit>

#include "event/digest.h"

namespace simple_trace::model {

StorageSpan span_of(const TensorInfo& tensor) {
  constexpr double kMostElements = 1e17;
  return {tensor.storage, std::clamp<int64_t>(tensor.offset, 0, kMostElements),
          static_cast<int64_t>(std::clamp(tensor.elements(), 0.0, kMostElements))};
}

KnownValues::KnownValues(Storages& storages)
    : latest_(storages, {200'000, "tensors with statistics"}), wholes_(storages) {}

void KnownValues::note_read(const TensorInfo& tensor) {
  const StorageSpan span = span_of(tensor);
  if (const Known* known = latest_.find(span.storage);
      known != nullptr && known->elements > span.elements)
    wholes_.set(tensor, *known);
  latest_.set(tensor, {*tensor.stats.summary, span.offset, span.elements, writer_of(span.storage)});
}

// An initialiser may draw values and then scale, clamp or move them.
bool KnownValues::gives_random_values(const Call& call) const {
  if (call.where.phase != Phase::Forward || !call.where.site->module.empty()) return false;
  if (draws_random_numbers(call)) return !call.op->has(Fact::Shuffles);
  bool any = false;
  for (const Value& argument : call.arguments) {
    if (!is_input_with_storage(call, argument)) continue;
    const Writer& writer = writer_of(argument.tensor.storage);
    // A later copy has the values of a model that is already in use.
    if (!writer.is_random || writer.where.step != call.where.step) return false;
    any = true;
  }
  // Loading a model's own tensors into it changes nothing.
  const TensorInfo* source = tensor_in(call.arguments, 1);
  return any && (call.where.label.text() != kLoadingLabel ||
                 (source != nullptr && source->storage == call.arguments[0].tensor.storage));
}

void KnownValues::note_write(const Call& call, const TensorInfo& result, bool is_random) {
  const StorageSpan span = span_of(result);
  const auto& stats = result.stats.summary;
  latest_.set(result, {stats.value_or(stats::Summary{}),
                       span.offset,
                       stats ? span.elements : 0,
                       {call.op, call.index, call.where, is_random}});
  if (result.written) wholes_.erase(result);
}

const stats::Summary* KnownValues::stats_of(const StorageSpan& span) const {
  const Known* known = latest_.find(span.storage);
  const bool fits =
      known != nullptr && known->offset == span.offset && known->elements == span.elements;
  return fits && span.elements > 0 ? &known->stats : nullptr;
}

const KnownValues::Known* KnownValues::known_around(const TensorInfo& tensor) const {
  const StorageSpan span = span_of(tensor);
  for (const auto* slot : {&latest_, &wholes_}) {
    const Known* known = slot->find(span.storage);
    if (known != nullptr && known->elements > 0 && known->offset <= span.offset &&
        span.offset + span.elements <= known->offset + known->elements)
      return known;
  }
  return nullptr;
}

const stats::Summary* KnownValues::stats_around(const TensorInfo& tensor) const {
  const Known* around = known_around(tensor);
  return around != nullptr ? &around->stats : nullptr;
}

std::optional<stats::Moments> KnownValues::moments_of(const TensorInfo& tensor) const {
  const Known* around = known_around(tensor);
  if (around == nullptr || !around->stats.all_finite()) return std::nullopt;
  return stats::Moments::of(around->stats, static_cast<double>(around->elements));
}

uint64_t KnownValues::fingerprint_of(const TensorInfo& tensor) const {
  const StorageSpan span = span_of(tensor);
  const Known* around = known_around(tensor);
  if (around == nullptr || around->stats.min == around->stats.max) return 0;
  // A shuffled data set has the statistics that it had before, but other slices.
  if (around->elements != span.elements && !around->writer.is_random) return 0;
  const stats::Summary& stats = around->stats;
  uint64_t hash = extend_hash(Digest::kOfNothing, span.elements, span.offset - around->offset);
  for (const double number : {stats.norm, stats.mean, stats.min, stats.max})
    hash = extend_hash(hash, std::bit_cast<uint64_t>(number));
  return hash;
}

const Writer& KnownValues::writer_of(uint64_t storage) const {
  static constexpr Writer kNone;
  const Known* known = latest_.find(storage);
  return known != nullptr ? known->writer : kNone;
}

}  // namespace simple_trace::model
