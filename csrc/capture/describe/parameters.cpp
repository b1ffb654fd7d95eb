#include "capture/describe/parameters.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "base/leaked_singleton.h"
#include "capture/describe/tensor_memory.h"
#include "capture/storages/storage_map.h"

namespace simple_trace::capture {
namespace {

// An optimizer that creates state for one parameter at a time would otherwise cost quadratic time.
constexpr int kMostLooksAtNewState = 64;
constexpr int64_t kCostOfSearch = 20;  // besides its modules and parameters
constexpr size_t kChecksPerGradient = 8;
constexpr size_t kStampCount = 1 << 16;

// The bytes of a storage that a tensor takes up. Several parameters may share one flat storage.
struct TensorBytes {
  const c10::StorageImpl* storage;
  int64_t begin = 0;
  int64_t end = 0;

  explicit TensorBytes(const at::Tensor& tensor) : storage(storage_impl_of(tensor)) {
    if (storage == nullptr || !is_plain(tensor)) return;
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const auto item_size = static_cast<int64_t>(impl.itemsize());
    begin = impl.storage_offset() * item_size;
    end = begin + impl.numel() * item_size;
  }
};

size_t stamp_index(const c10::StorageImpl* storage) {
  return storage_number(storage) % kStampCount;
}

// An entry has a weak reference. Their count is nearer to hand than the stamp, and starts at 1.
bool may_have_entry(const at::Tensor& tensor) {
  auto storage = c10::intrusive_ptr<c10::StorageImpl>::reclaim(storage_impl_of(tensor));
  const bool is_watched = storage.weak_use_count() > 1;
  storage.release();
  return is_watched;
}

// A stamp changes whenever an entry for one of its storages does, and is 0 if they have none.
std::array<std::atomic<uint32_t>, kStampCount> stamps;

// Use it under process::mutex().
class NameTable {
 public:
  struct Entry {
    int64_t begin;
    int64_t end;
    ParameterNames::Name name;

    bool operator==(const Entry&) const = default;
  };

  // The last entry that begins at or before this byte, or null.
  const Entry* find(const c10::StorageImpl* storage, int64_t byte) {
    const Entries* entries = map_.find(storage);
    if (entries == nullptr) return nullptr;
    const Entry* after = std::ranges::upper_bound(*entries, byte, {}, &Entry::begin);
    return after != entries->begin() ? after - 1 : nullptr;
  }

  void set(const c10::Storage& storage, const Entry& entry) {
    sweep_if_due();
    const auto [entries, is_new] = map_.find_or_add(storage);
    Entry* place = std::ranges::lower_bound(*entries, entry.begin, {}, &Entry::begin);
    if (place == entries->end() || place->begin != entry.begin) {
      entries->insert(place, entry);
    } else if (std::exchange(*place, entry) == entry) {
      return;
    }
    restamp(storage.unsafeGetStorageImpl(), is_new ? 1 : 0);
  }

  void sweep_if_due(size_t earned = 0) {
    map_.earn(earned);
    map_.sweep_if_due([this](const auto& freed) { restamp(freed.address(), -1); });
  }

 private:
  using Entries = c10::SmallVector<Entry, 1>;  // by their beginnings

  void restamp(const c10::StorageImpl* storage, int added) {
    const size_t index = stamp_index(storage);
    last_stamp_ = std::max(1U, last_stamp_ + 1);
    stamps[index].store((storages_by_stamp_[index] += added) != 0 ? last_stamp_ : 0,
                        std::memory_order_relaxed);
  }

  StorageMap<Entries> map_;
  std::array<int32_t, kStampCount> storages_by_stamp_{};
  uint32_t last_stamp_ = 0;
};

void set_name(const at::Tensor& tensor, const ParameterNames::Name& name) {
  if (const at::Tensor local = local_part(tensor); !local.is_same(tensor)) set_name(local, name);
  const TensorBytes extent(tensor);
  if (extent.storage == nullptr) return;
  const std::lock_guard lock(process::mutex());
  leaked_singleton<NameTable>().set(tensor.unsafeGetTensorImpl()->unsafe_storage(),
                                    {extent.begin, extent.end, name});
}

}  // namespace

void name_parameter(void* tensor, Symbol name) {
  set_name(tensor_at(tensor), {name, {}});
}

void note_buffer(void* address) {
  const at::Tensor tensor = tensor_at(address);
  const TensorBytes extent(tensor);
  const std::lock_guard lock(process::mutex());
  // It may share a parameter's memory.
  if (extent.storage != nullptr && tensor.is_floating_point() &&
      leaked_singleton<NameTable>().find(extent.storage, extent.end) == nullptr)
    set_name(tensor, {.is_buffer = true});
}

void describe_parameter(void* address, TensorInfo& out) {
  const at::Tensor tensor = tensor_at(address);
  TensorDescriber().describe(tensor, out);
  if (ThreadState* thread = ThreadState::current())
    copy_name(thread->part<ParameterNames>().find(tensor), out);
}

const ParameterNames::Name* ParameterNames::find(const at::Tensor& tensor) {
  return may_have_entry(tensor) ? find_cached(tensor) : nullptr;
}

[[gnu::noinline]] const ParameterNames::Name* ParameterNames::find_cached(
    const at::Tensor& tensor) {
  const auto* storage = storage_impl_of(tensor);
  const uint32_t stamp = stamps[stamp_index(storage)].load(std::memory_order_relaxed);
  if (stamp == 0) return nullptr;
  const TensorBytes extent(tensor);
  Cached& cached = cache_[(storage_number(extent.storage) + extent.begin) % cache_.size()];
  if (cached.storage != extent.storage || cached.begin != extent.begin || cached.stamp != stamp) {
    cached = {.storage = extent.storage, .begin = extent.begin, .stamp = stamp};
    fill(cached);
  }
  return extent.end <= cached.end ? &cached.name : nullptr;
}

[[gnu::noinline]] void ParameterNames::fill(Cached& cached) {
  const std::lock_guard lock(process::mutex());
  if (const auto* entry = leaked_singleton<NameTable>().find(cached.storage, cached.begin))
    std::tie(cached.end, cached.name) = std::tie(entry->end, entry->name);
}

const ParameterNames::Name* ParameterNames::find_or_search(const at::Tensor& tensor) {
  if (const Name* name = find(tensor); name != nullptr && !name->is_buffer) return name;
  const PythonHooks* hooks = python_hooks;
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const void* object = impl.pyobj_slot()->load_pyobj();
  const bool is_parameter =
      hooks != nullptr && object != nullptr && impl.unsafe_storage() && hooks->is_parameter(object);
  return is_parameter ? search(tensor) : nullptr;
}

[[gnu::noinline]] const ParameterNames::Name* ParameterNames::search(const at::Tensor& tensor) {
  if (!python_hooks.load()->name_visible_parameters(/*only_innermost=*/true)) return nullptr;
  if (find(tensor) == nullptr && search_everywhere() && find(tensor) == nullptr)
    set_name(tensor, {});
  return find(tensor);
}

bool ParameterNames::search_everywhere() {
  const PythonHooks* hooks = python_hooks;
  if (hooks == nullptr || credit_ <= 0) return false;
  const auto cost = hooks->name_visible_parameters(/*only_innermost=*/false);
  credit_ -= kCostOfSearch + static_cast<int64_t>(cost.value_or(0));
  return cost.has_value();
}

void ParameterNames::name_arguments(RunningCall& running,
                                    std::span<const DescribedTensor> tensors) {
  for (const auto& [tensor, position] : tensors) {
    copy_name(running.parent == nullptr ? find_or_search(*tensor) : find(*tensor),
              running.call.arguments[position].tensor);
  }
  if (running.call.op->has(Fact::ReplacesData) && tensors.size() == 2) [[unlikely]] {
    if (const Name* name = find(*tensors[0].tensor)) set_name(*tensors[1].tensor, Name(*name));
  }
}

void ParameterNames::name_results(RunningCall& running, std::span<const DescribedTensor> tensors) {
  const auto wants_name_of = running.sink->session().needs.wants_name_of;
  for (const auto& [tensor, position] : tensors) {
    TensorInfo& info = running.call.results[position].tensor;
    const Name* name = find(*tensor);
    // It may be the `.data` of a parameter that nothing has used yet, such as a moving average's.
    if (name == nullptr && info.written && wants_name_of != nullptr && wants_name_of(info) &&
        running.parent == nullptr && running.call.where.site->module.empty() &&
        search_everywhere()) {
      name = find(*tensor);
    }
    copy_name(name, info);
  }
}

void ParameterNames::name_gradient_of(const at::Tensor& parameter) {
  const at::Tensor* gradient = gradient_of(parameter);
  const Name* name = find(parameter);
  if (gradient == nullptr || name == nullptr || name->parameter.empty()) return;
  set_name(*gradient, {name->parameter, leaked_singleton([] { return Symbol(kGradientRole); })});
  if (const c10::Storage& storage = gradient->unsafeGetTensorImpl()->unsafe_storage())
    last_gradient_ = storage.getWeakStorageImpl();
  ++gradients_;
}

void ParameterNames::release_gradients() {
  last_gradient_.reset();
  const std::lock_guard lock(process::mutex());
  leaked_singleton<NameTable>().sweep_if_due(kChecksPerGradient * std::exchange(gradients_, 0));
}

void ParameterNames::name_state_of(const SteppingOptimizer& optimizer) {
  // A teacher or a moving average may be written to long before it runs.
  if (!last_optimizer_.alive() && optimizer.optimizer.alive()) {
    last_optimizer_ = optimizer.optimizer;
    search_everywhere();
  }
  for (void* address : optimizer.parameters) {
    const at::Tensor parameter = tensor_at(address);
    if (find_or_search(parameter) != nullptr) name_gradient_of(parameter);
  }
  name_state(optimizer);
  looks_left_ = optimizer.states.empty() ? kMostLooksAtNewState : 0;
  may_have_new_state_ = false;
}

void ParameterNames::name_state(const SteppingOptimizer& optimizer) {
  for (const auto& [parameter, key, tensor] : optimizer.states) {
    const Name* name = find(tensor_at(parameter));
    if (name == nullptr || name->parameter.empty()) continue;
    const Name of_state{name->parameter, key};
    const at::Tensor state = tensor_at(tensor);
    // Some optimizers keep the parameter itself in their state.
    if (const Name* known = find(state);
        known == nullptr || (*known != of_state && !known->role.empty()))
      set_name(state, of_state);
  }
}

// An optimizer creates its state in its first step, just before it first writes to it.
void ParameterNames::follow_new_state(const RunningCall& running) {
  if (may_have_new_state_ && !running.written.empty()) {
    may_have_new_state_ = false;
    --looks_left_;
    python_hooks.load()->with_stepping_optimizer(
        /*with_states=*/true,
        [this](const SteppingOptimizer& optimizer) { name_state(optimizer); });
  }
  may_have_new_state_ |= running.call.op->has(Fact::MakesZeros, Fact::Clones);
}

}  // namespace simple_trace::capture
