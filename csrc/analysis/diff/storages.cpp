#include "analysis/diff/storages.h"

#include <algorithm>
#include <bit>

namespace simple_trace::analysis::diff {
namespace {

constexpr size_t kMaxViews = 8;
constexpr size_t kMaxStorages = 500'000;

int64_t size_of(const TensorInfo& tensor) {
  uint64_t size = 1;
  for (const int64_t extent : tensor.shape) size *= static_cast<uint64_t>(extent);
  return static_cast<int64_t>(size & INT64_MAX);
}

// Equal for tensors that go through the same elements in the same order.
uint64_t geometry_of(const TensorInfo& tensor) {
  uint64_t geometry = combine(tensor.offset, size_of(tensor));
  for (size_t d = 0; d < tensor.strides.size(); ++d)
    geometry = combine(combine(geometry, tensor.shape[d]), tensor.strides[d]);
  return geometry;
}

uint64_t layout_of(const TensorInfo& tensor) {
  return combine(geometry_of(tensor), tensor.dtype.id());
}

}  // namespace

DatumPtr Storages::describe(const TensorInfo& tensor, uint64_t derived) const {
  const values::Figures& figures = tensor.figures;
  auto datum = std::make_shared<Datum>();
  datum->fingerprint = derived;
  datum->known = evidence_ <= Evidence::Structure;
  datum->floating = flow::is_floating_point(tensor);
  datum->trainable = tensor.trainable;
  datum->size = size_of(tensor);
  datum->geometry = geometry_of(tensor);
  if (const auto& summary = figures.summary;
      summary && !summary->uncounted && evidence_ >= Evidence::Summaries) {
    datum->norm = summary->norm;
    datum->non_finite = combine(combine(summary->nan, summary->posinf), summary->neginf);
    if (evidence_ == Evidence::Summaries) {
      // Sums depend in their last bits on strides and on the processor, so they are left out.
      datum->fingerprint =
          combine(combine(datum->non_finite, std::bit_cast<uint64_t>(summary->min)),
                  std::bit_cast<uint64_t>(summary->max));
      datum->known = true;
    }
  }
  if (evidence_ == Evidence::Hashes && figures.hash) {
    datum->fingerprint = *figures.hash;
    datum->known = true;
    datum->sketch = figures.sketch;
  }
  return datum;
}

Storages::Storage& Storages::storage_of(const TensorInfo& tensor) {
  if (storages_.all().size() > kMaxStorages) storages_.all().clear();
  return storages_[tensor];
}

void Storages::remember(Storage& storage, const TensorInfo& tensor, const DatumPtr& datum) {
  const uint64_t layout = layout_of(tensor);
  std::erase_if(storage.views, [&](const auto& view) { return view.first == layout; });
  if (storage.views.size() == kMaxViews) storage.views.erase(storage.views.begin() + 1);
  storage.views.emplace_back(layout, datum);
}

DatumPtr Storages::Storage::find(uint64_t layout) const {
  const auto found = std::ranges::find(views, layout, [](const auto& view) { return view.first; });
  return found != views.end() ? found->second : nullptr;
}

void Storages::look_into(const Storage& storage, Datum& datum) {
  datum.whole = storage.contents;
  if (storage.contents) datum.source = storage.contents->source;
  datum.trainable |= storage.trainable;
  datum.uninitialised = storage.unwritten > 0;
}

DatumPtr Storages::read(const TensorInfo& tensor) {
  Storage& storage = storage_of(tensor);
  const uint64_t layout = layout_of(tensor);
  DatumPtr seen = storage.find(layout);
  if (seen && !tensor.has_figures()) return seen;
  DatumPtr datum =
      describe(tensor, combine(storage.contents ? storage.contents->fingerprint : 0, layout));
  if (seen && !datum->known) return seen;
  if (seen && seen->known) {
    const bool same = seen->fingerprint == datum->fingerprint;
    if (same && (seen->sketch || !datum->sketch || storage.contents)) return seen;
    if (!same) storage = {};  // written behind torch's back
  }
  look_into(storage, *datum);
  if (!storage.contents && tensor.fills_storage) storage.contents = datum;
  remember(storage, tensor, datum);
  return datum;
}

DatumPtr Storages::note_view(const TensorInfo& tensor, uint64_t derived, bool is_node) {
  Storage& storage = storage_of(tensor);
  DatumPtr seen = storage.find(layout_of(tensor));
  if (seen && !is_node && seen->fingerprint == tensor.figures.hash) return seen;
  DatumPtr datum = describe(tensor, derived);
  look_into(storage, *datum);
  // A view with the same layout as its base takes the base's figures, which include the sketch.
  if (seen && (evidence_ <= Evidence::Structure || !datum->known ||
               seen->fingerprint == datum->fingerprint)) {
    if (!is_node) return seen;
    std::tie(datum->fingerprint, datum->known, datum->sketch) =
        std::tie(seen->fingerprint, seen->known, seen->sketch);
  }
  remember(storage, tensor, datum);
  return datum;
}

void Storages::note_base(const TensorInfo& tensor) {
  if (tensor.trainable) storages_[tensor].trainable = true;
}

void Storages::note_allocation(const TensorInfo& tensor) {
  Storage& storage = storage_of(tensor);
  if (!tensor.written) storage = {};
  if (!storage.contents) storage.unwritten = size_of(tensor);
}

Node::Result Storages::write(const TensorInfo& tensor, DatumPtr datum, bool reads_it) {
  Storage& storage = storage_of(tensor);
  if (!tensor.written) storage = {};
  Node::Result result{std::move(datum), tensor.written && reads_it, storage.contents};
  result.datum->uninitialised = reads_it && storage.unwritten > 0;
  if (!reads_it)
    storage.unwritten =
        tensor.fills_storage ? 0 : std::max<int64_t>(0, storage.unwritten - result.datum->size);
  if (tensor.written && !tensor.fills_storage) {
    const uint64_t before = storage.contents ? storage.contents->fingerprint : 0;
    result.contents = std::make_shared<Datum>();
    result.contents->fingerprint =
        combine(combine(before, layout_of(tensor)), result.datum->fingerprint);
    result.contents->source = result.datum->source;
  }
  storage.contents = result.contents ? result.contents : result.datum;
  storage.views.assign(1, {layout_of(tensor), result.datum});
  return result;
}

bool Storages::holds(const TensorInfo& tensor, const Datum& datum) const {
  const Storage* storage = storages_.find(tensor);
  return storage != nullptr && std::ranges::any_of(storage->views, [&](const auto& view) {
           return view.second->source == Datum::Source::Computed &&
                  view.second->fingerprint == datum.fingerprint;
         });
}

}  // namespace simple_trace::analysis::diff
