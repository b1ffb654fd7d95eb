#include "dispatch/locate/native_optimizers.h"

#include <algorithm>

#include "dispatch/describe/running_call.h"

namespace simple_trace::dispatch {

void NativeOptimizers::note_op_of_step(const Schema& schema, c10::ArrayRef<c10::IValue> arguments,
                                       const std::shared_ptr<Steps>& steps) {
  if (stepping_ != steps) {
    end_step();
    stepping_ = steps;
    steps->note_native_optimizer();
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!schema.arguments[i].written) continue;
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage())
        written_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
    });
  }
}

void NativeOptimizers::end_step() {
  const std::shared_ptr<Steps> steps = std::exchange(stepping_, nullptr);
  if (!steps) return;
  const auto is_freed = [](const auto& entry) { return entry.second.expired(); };
  Storages written = std::exchange(written_, {});
  std::erase_if(written, is_freed);
  const bool is_first =
      counted_.lock() != steps || of_first_.empty() || std::ranges::any_of(of_first_, is_freed) ||
      std::ranges::any_of(written,
                          [&](const auto& entry) { return of_first_.contains(entry.first); });
  if (!is_first) return;
  counted_ = steps;
  of_first_ = std::move(written);
  steps->native_step_ended();
}

}  // namespace simple_trace::dispatch
