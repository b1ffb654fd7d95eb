#include "diff/storages.h"

#include <algorithm>
#include <bit>

#include "diff/similarity.h"

namespace simple_trace::diff {
namespace {

constexpr size_t kMaxViews = 8;
constexpr size_t kMaxStorages = 500'000;

int64_t size_of(const TensorInfo& tensor) {
  uint64_t size = 1;
  for (const int64_t extent : tensor.shape) size *= static_cast<uint64_t>(extent);
  return static_cast<int64_t>(size & INT64_MAX);
}

// Equal for tensors that go through the same elements in the same order, and read them alike.
uint64_t layout_of(const TensorInfo& tensor) {
  uint64_t layout = combine(combine(tensor.offset, size_of(tensor)), tensor.dtype.id());
  for (size_t d = 0; d < tensor.strides.size(); ++d)
    layout = combine(combine(layout, tensor.shape[d]), tensor.strides[d]);
  return layout;
}

// Narrower integers are usually quantised reals.
bool holds_counts(const TensorInfo& tensor) {
  const std::string_view dtype = tensor.dtype.text();
  return dtype == "int64" || dtype == "int32" || dtype == "bool";
}

}  // namespace

DatumPtr Storages::describe(const TensorInfo& tensor, uint64_t derived) const {
  const stats::TensorStats& stats = tensor.stats;
  auto datum = std::make_shared<Datum>();
  datum->fingerprint = derived;
  datum->known = evidence_ <= Evidence::Structure;
  datum->floating = model::is_floating_point(tensor);
  datum->trainable = tensor.trainable;
  datum->size = size_of(tensor);
  datum->counts = holds_counts(tensor);
  datum->dtype = tensor.dtype;
  datum->row_length = tensor.shape.empty() ? 0 : tensor.shape.back();
  for (const int64_t extent : tensor.shape) datum->shape = combine(datum->shape, extent);
  if (stats.rows && datum->row_length > 0 &&
      std::ssize(*stats.rows) == datum->size / datum->row_length) {
    datum->rows = stats.rows;
  }
  if (const auto& summary = stats.summary;
      summary && !summary->uncounted && evidence_ >= Evidence::Summaries) {
    datum->norm = summary->norm;
    datum->min = static_cast<float>(summary->min);
    datum->max = static_cast<float>(summary->max);
    datum->mean = static_cast<float>(summary->mean);
    datum->has_nan = summary->nan > 0;
    datum->only_nan = datum->has_nan && summary->nan >= datum->size;
    datum->has_inf = summary->posinf > 0 || summary->neginf > 0;
    datum->non_finite = combine(combine(summary->nan, summary->posinf), summary->neginf);
    if (evidence_ == Evidence::Summaries) {
      // Sums depend in their last bits on strides and on the processor, so they are left out.
      datum->fingerprint =
          combine(combine(datum->non_finite, std::bit_cast<uint64_t>(summary->min)),
                  std::bit_cast<uint64_t>(summary->max));
      datum->known = true;
    }
  }
  if (const auto fingerprint = fingerprint_of(stats, evidence_)) {
    datum->fingerprint = *fingerprint;
    datum->known = true;
    datum->sketch = stats.sketch;
    // Without a summary, NaN and Inf show only in that the sketch leaves them out.
    if (!stats.summary && stats.hash && datum->floating && datum->sketch == stats::Sketch{})
      datum->has_inf = hash_kind_.of_zeros(datum->size).value_or(*stats.hash) != *stats.hash;
  }
  return datum;
}

Storages::Storage& Storages::storage_of(const TensorInfo& tensor) {
  if (storages_.all().size() > kMaxStorages) {
    has_lost_track_ = true;
    std::erase_if(storages_.all(),
                  [](const auto& entry) { return entry.second.parameter.empty(); });
    if (storages_.all().size() > kMaxStorages / 2) storages_.all().clear();
  }
  Storage& storage = storages_[tensor];
  if (!tensor.parameter.empty())
    std::tie(storage.parameter, storage.role) = std::tie(tensor.parameter, tensor.role);
  return storage;
}

void Storages::Storage::fill(const TensorInfo& tensor, const DatumPtr& datum) {
  contents = datum;
  size = datum->size;
  layout = BaseLayout(tensor);
  datum->order = layout.order_within(tensor);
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

void Storages::look_into(const Storage& storage, const TensorInfo& tensor, Datum& datum) {
  datum.whole = storage.contents;
  if (storage.contents) {
    datum.source = storage.contents->source;
    datum.maker = storage.contents->maker;
    datum.cancelled = storage.contents->cancelled;
    if (storage.contents->dtype == tensor.dtype) datum.order = storage.layout.order_within(tensor);
  }
  datum.trainable |= storage.trainable;
  datum.uninitialised = storage.unwritten > 0;
}

DatumPtr Storages::read(const TensorInfo& tensor) {
  Storage& storage = storage_of(tensor);
  const auto name = std::pair(storage.parameter, storage.role);
  DatumPtr datum = value_of(storage, tensor);
  // A parameter gets its name only when a module uses it, which is long after it was made.
  std::tie(datum->parameter, datum->role) = name;
  datum->used = true;
  if (datum->whole) datum->whole->used = true;
  return datum;
}

DatumPtr Storages::value_of(Storage& storage, const TensorInfo& tensor) const {
  const uint64_t layout = layout_of(tensor);
  DatumPtr seen = storage.find(layout);
  if (seen && !tensor.has_stats()) return seen;
  DatumPtr datum =
      describe(tensor, combine(storage.contents ? storage.contents->fingerprint : 0, layout));
  if (seen && !datum->known) return seen;
  if (seen && seen->known) {
    const bool same = seen->fingerprint == datum->fingerprint;
    if (same && (seen->sketch || !datum->sketch || storage.contents)) return seen;
    if (!same) storage = {};  // written behind torch's back
  }
  look_into(storage, tensor, *datum);
  if (!storage.contents && tensor.fills_storage) storage.fill(tensor, datum);
  remember(storage, tensor, datum);
  return datum;
}

DatumPtr Storages::note_view(const TensorInfo& tensor, uint64_t derived, bool is_node) {
  Storage& storage = storage_of(tensor);
  DatumPtr seen = storage.find(layout_of(tensor));
  if (seen && !is_node && seen->fingerprint == fingerprint_of(tensor.stats, evidence_)) return seen;
  DatumPtr datum = describe(tensor, derived);
  look_into(storage, tensor, *datum);
  // A view with the same layout as its base takes the base's statistics, which include the sketch.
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
  if (tensor.trainable || !tensor.parameter.empty())
    storage_of(tensor).trainable |= tensor.trainable;
}

void Storages::note_allocation(const TensorInfo& tensor) {
  Storage& storage = storage_of(tensor);
  if (!tensor.written) storage = {};
  if (storage.contents) return;
  storage.unwritten = storage.size = size_of(tensor);
  storage.layout = BaseLayout(tensor);
}

Node::Result Storages::write(const TensorInfo& tensor, DatumPtr datum, bool reads_it) {
  Storage& storage = storage_of(tensor);
  if (!tensor.written) storage = {};
  datum->serial = ++writes_;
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
    result.contents->maker = result.datum->maker;
    result.contents->serial = result.datum->serial;
    result.contents->size = storage.size;
    result.order = storage.layout.order_within(tensor);
    result.region = layout_of(tensor);
    result.overwritten = storage.find(result.region);
    storage.contents = result.contents;
  } else {
    storage.fill(tensor, result.datum);
  }
  std::tie(result.datum->parameter, result.datum->role) = std::tie(storage.parameter, storage.role);
  storage.views.assign(1, {layout_of(tensor), result.datum});
  return result;
}

void Storages::keep_only(std::span<const uint64_t> alive) {
  std::erase_if(storages_.all(),
                [&](const auto& entry) { return !std::ranges::binary_search(alive, entry.first); });
}

Leftovers Storages::leftovers() {
  Leftovers left;
  for (const auto& [number, storage] : storages_.all()) {
    if (!storage.contents) continue;
    left.contents.push_back(storage.contents);
    for (const auto& [layout, view] : storage.views) {
      if (view->whole && !view->trainable && view->source != Datum::Source::Outside)
        left.views.push_back(view);
    }
  }
  // The table's own order depends on addresses.
  std::ranges::sort(left.contents, {}, [](const DatumPtr& datum) { return datum->serial; });
  return left;
}

bool Storages::holds(const TensorInfo& tensor, const Datum& datum) const {
  const Storage* storage = storages_.find(tensor);
  return storage != nullptr && std::ranges::any_of(storage->views, [&](const auto& view) {
           return view.second->source == Datum::Source::Computed &&
                  view.second->fingerprint == datum.fingerprint;
         });
}

}  // namespace simple_trace::diff
