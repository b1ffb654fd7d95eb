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

Storages::Storages(model::Storages& storages, Evidence evidence, recording::HashKind hash_kind)
    : evidence_(evidence),
      hash_kind_(hash_kind),
      storages_(storages, {.on_release = [](Storage& old, const TensorInfo* argument) {
                  // A view of a parameter can mark its storage before any op has found that to be
                  // new.
                  if (argument == nullptr || old.contents) return false;
                  old = {.trainable = old.trainable, .parameter = old.parameter, .role = old.role};
                  return true;
                }}) {}

StatePtr Storages::describe(const TensorInfo& tensor, uint64_t derived) const {
  const stats::TensorStats& stats = tensor.stats;
  auto state = std::make_shared<TensorState>();
  state->fingerprint = derived;
  state->known = evidence_ <= Evidence::Structure;
  state->floating = model::is_floating_point(tensor);
  state->trainable = tensor.trainable;
  state->size = size_of(tensor);
  state->counts = holds_counts(tensor);
  state->dtype = tensor.dtype;
  state->is_contiguous = tensor.strides.empty();
  state->row_length = tensor.shape.empty() ? 0 : tensor.shape.back();
  for (const int64_t extent : tensor.shape) state->shape = combine(state->shape, extent);
  if (stats.rows && state->row_length > 0 &&
      std::ssize(*stats.rows) == state->size / state->row_length) {
    state->rows = stats.rows;
  }
  if (const auto& summary = stats.summary;
      summary && !summary->uncounted && evidence_ >= Evidence::Summaries) {
    state->norm = summary->norm;
    state->min = static_cast<float>(summary->min);
    state->max = static_cast<float>(summary->max);
    state->mean = static_cast<float>(summary->mean);
    state->has_nan = summary->nan > 0;
    state->only_nan = state->has_nan && summary->nan >= state->size;
    state->has_inf = summary->posinf > 0 || summary->neginf > 0;
    state->non_finite = combine(combine(summary->nan, summary->posinf), summary->neginf);
    if (evidence_ == Evidence::Summaries) {
      // Sums depend in their last bits on strides and on the processor, so they are left out.
      state->fingerprint =
          combine(combine(state->non_finite, std::bit_cast<uint64_t>(summary->min)),
                  std::bit_cast<uint64_t>(summary->max));
      state->known = true;
    }
  }
  if (const auto fingerprint = fingerprint_of(stats, evidence_)) {
    state->fingerprint = *fingerprint;
    state->known = true;
    state->sketch = stats.sketch;
    // Without a summary, NaN and Inf show only in that the sketch leaves them out.
    if (!stats.summary && stats.hash && state->floating && state->sketch == stats::Sketch{})
      state->has_inf = hash_kind_.of_zeros(state->size).value_or(*stats.hash) != *stats.hash;
  }
  return state;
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

void Storages::Storage::fill(const TensorInfo& tensor, const StatePtr& state) {
  contents = state;
  size = state->size;
  layout = BaseLayout(tensor);
  state->order = layout.order_within(tensor);
}

void Storages::remember(Storage& storage, const TensorInfo& tensor, const StatePtr& state) {
  const uint64_t layout = layout_of(tensor);
  std::erase_if(storage.views, [&](const auto& view) { return view.first == layout; });
  if (storage.views.size() == kMaxViews) storage.views.erase(storage.views.begin() + 1);
  storage.views.emplace_back(layout, state);
}

StatePtr Storages::Storage::find(uint64_t layout) const {
  const auto found = std::ranges::find(views, layout, [](const auto& view) { return view.first; });
  return found != views.end() ? found->second : nullptr;
}

void Storages::look_into(const Storage& storage, const TensorInfo& tensor, TensorState& state) {
  state.whole = storage.contents;
  if (storage.contents) {
    state.source = storage.contents->source;
    state.producer = storage.contents->producer;
    state.cancelled = storage.contents->cancelled;
    if (storage.contents->dtype == tensor.dtype) state.order = storage.layout.order_within(tensor);
  }
  state.trainable |= storage.trainable;
  state.uninitialised = storage.unwritten > 0;
}

StatePtr Storages::read(const TensorInfo& tensor) {
  Storage& storage = storage_of(tensor);
  const auto name = std::pair(storage.parameter, storage.role);
  StatePtr state = value_of(storage, tensor);
  // A parameter gets its name only when a module uses it, which is long after it was made.
  std::tie(state->parameter, state->role) = name;
  state->used = state->stored().used = true;
  state->stored().in_graph |= tensor.in_graph;
  return state;
}

StatePtr Storages::value_of(Storage& storage, const TensorInfo& tensor) const {
  const uint64_t layout = layout_of(tensor);
  StatePtr seen = storage.find(layout);
  if (seen && !tensor.has_stats()) return seen;
  StatePtr state =
      describe(tensor, combine(storage.contents ? storage.contents->fingerprint : 0, layout));
  if (seen && !state->known) return seen;
  if (seen && seen->known) {
    const bool same = seen->fingerprint == state->fingerprint;
    if (same && (seen->sketch || !state->sketch || storage.contents)) return seen;
    if (!same) storage = {};  // written behind torch's back
  }
  look_into(storage, tensor, *state);
  if (!storage.contents && tensor.fills_storage) storage.fill(tensor, state);
  remember(storage, tensor, state);
  return state;
}

StatePtr Storages::note_view(const TensorInfo& tensor, uint64_t derived, bool is_node) {
  Storage& storage = storage_of(tensor);
  StatePtr seen = storage.find(layout_of(tensor));
  if (seen && !is_node && seen->fingerprint == fingerprint_of(tensor.stats, evidence_)) return seen;
  StatePtr state = describe(tensor, derived);
  look_into(storage, tensor, *state);
  // A view with the same layout as its base takes the base's statistics, which include the sketch.
  if (seen && (evidence_ <= Evidence::Structure || !state->known ||
               seen->fingerprint == state->fingerprint)) {
    if (!is_node) return seen;
    std::tie(state->fingerprint, state->known, state->sketch) =
        std::tie(seen->fingerprint, seen->known, seen->sketch);
  }
  remember(storage, tensor, state);
  return state;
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

void Storages::note_unwritten_part(const TensorInfo& tensor) {
  Storage& storage = storage_of(tensor);
  storage.unwritten = storage.size;
  storage.contents->uninitialised = true;
}

Node::Result Storages::write(const TensorInfo& tensor, StatePtr state, bool reads_it) {
  Storage& storage = storage_of(tensor);
  // The list of views is replaced below, in the same buffer.
  if (!tensor.written) storage = {.views = std::move(storage.views)};
  state->serial = ++writes_;
  Node::Result result{std::move(state), tensor.written && reads_it, storage.contents};
  result.state->uninitialised = reads_it && storage.unwritten > 0;
  if (!reads_it)
    storage.unwritten =
        tensor.fills_storage ? 0 : std::max<int64_t>(0, storage.unwritten - result.state->size);
  if (tensor.written && !tensor.fills_storage) {
    const uint64_t before = storage.contents ? storage.contents->fingerprint : 0;
    storage.contents = std::make_shared<TensorState>();
    TensorState& contents = *storage.contents;
    const uint64_t region = layout_of(tensor);
    contents.fingerprint = combine(combine(before, region), result.state->fingerprint);
    contents.source = result.state->source;
    contents.producer = result.state->producer;
    contents.serial = result.state->serial;
    contents.size = storage.size;
    result.part = std::make_unique<Node::Part>(Node::Part{
        storage.contents, storage.find(region), storage.layout.order_within(tensor), region});
  } else {
    storage.fill(tensor, result.state);
  }
  std::tie(result.state->parameter, result.state->role) = std::tie(storage.parameter, storage.role);
  storage.views.assign(1, {layout_of(tensor), result.state});
  return result;
}

void Storages::keep_only(std::span<const uint64_t> alive) {
  std::erase_if(storages_.all(),
                [&](const auto& entry) { return !std::ranges::binary_search(alive, entry.first); });
}

std::vector<StatePtr> Storages::contents() {
  std::vector<StatePtr> all;
  for (const auto& [number, storage] : storages_.all()) {
    if (storage.contents) all.push_back(storage.contents);
  }
  // The table's own order depends on addresses.
  std::ranges::sort(all, {}, [](const StatePtr& state) { return state->serial; });
  return all;
}

bool Storages::holds(const TensorInfo& tensor, const TensorState& state) const {
  const Storage* storage = storages_.find(tensor.storage);
  return storage != nullptr && std::ranges::any_of(storage->views, [&](const auto& view) {
           return view.second->source == TensorState::Source::Computed &&
                  view.second->fingerprint == state.fingerprint;
         });
}

}  // namespace simple_trace::diff
