#include "dispatch/input_figures.h"

#include "dispatch/fill_figures.h"

namespace simple_trace::dispatch {

void InputFigures::fill(Frame& frame, const std::vector<DescribedTensor>& arguments,
                        values::Wanted wanted) {
  const uint64_t session = frame.lane->session().id;
  if (std::exchange(session_, session) != session) shown_.clear();
  // A view may be of memory that is still to be filled. Kernels are given nothing new.
  if (frame.inside_kernel || frame.call.op->is(Op::kView | Op::kAllocation)) return;
  for (const auto& [tensor, position] : arguments) {
    TensorInfo& info = frame.call.arguments[position].tensor;
    const bool overwritten = info.written && frame.call.op->is(Op::kOverwrites);
    if (info.storage == 0 || overwritten || shown_.count(info.storage) > 0) continue;
    fill_figures(*tensor, wanted, /*wait=*/false, info);
    if (info.fills_storage) remember(*tensor);
  }
}

void InputFigures::note_results(const Frame& frame, const std::vector<DescribedTensor>& results) {
  for (const auto& [tensor, position] : results) {
    const TensorInfo& info = frame.call.results[position].tensor;
    if (info.storage == 0 || frame.call.op->is(Op::kView)) continue;
    if (frame.call.op->is(Op::kCollective)) {
      shown_.erase(info.storage);
    } else if (info.fills_storage && info.has_figures()) {
      remember(*tensor);
    }
  }
}

void InputFigures::remember(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (shown_.count(storage_number(storage)) > 0) return;
  if (shown_.size() >= sweep_at_) {
    for (auto entry = shown_.begin(); entry != shown_.end();) {
      if (entry->second.expired()) {
        entry = shown_.erase(entry);
      } else {
        ++entry;
      }
    }
    sweep_at_ = 2 * shown_.size() + 64;
  }
  shown_.emplace(storage_number(storage), storage.getWeakStorageImpl());
}

}  // namespace simple_trace::dispatch
