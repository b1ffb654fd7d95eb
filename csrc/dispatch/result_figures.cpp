#include "dispatch/result_figures.h"

#include <algorithm>

#include "dispatch/fill_figures.h"
#include "dispatch/plain_tensor.h"

namespace simple_trace::dispatch {
namespace {

constexpr size_t kMaxRecent = 8;

bool is_reusable(const at::Tensor& tensor) {
  return is_plain(tensor) && !tensor.is_conj() && !tensor.is_neg() && is_readable(tensor);
}

}  // namespace

bool ResultFigures::Recent::describes(const at::Tensor& tensor) const {
  if (data != tensor.const_data_ptr() || dtype != tensor.scalar_type() || numel != tensor.numel()) {
    return false;
  }
  // A summary does not depend on the order of the values.
  return (contiguous && tensor.is_contiguous()) ||
         (gapless && !wanted.hash && tensor.is_non_overlapping_and_dense()) ||
         (tensor.sizes().equals(sizes) && tensor.strides().equals(strides));
}

void ResultFigures::begin(Frame& frame) {
  if (frame.parent == nullptr) forget_readings();
  frame.readings_before = readings_;
}

void ResultFigures::fill(Frame& frame, const std::vector<DescribedTensor>& results,
                         const Details& details) {
  // A view changes nothing, but the kernel that asked for it may have written through a pointer.
  const auto only_calls_ops = [](const Frame& f) {
    return f.call.op->is(Op::kView) ||
           (f.serving.schema->passes_results_on && !f.serving.keys.has(c10::DispatchKey::Python));
  };
  if (!only_calls_ops(frame)) forget_readings();
  uint64_t oldest_usable = frame.readings_before;
  if (frame.call.op->is(Op::kView)) {
    for (const Frame* f = frame.parent; f != nullptr && only_calls_ops(*f); f = f->parent) {
      oldest_usable = f->readings_before;
    }
  }
  // The search for NaN follows storages, so it needs neither views nor what composites pass on.
  const bool wanted = frame.shown && (!details.only_for_nan || frame.call.op->is(Op::kBringsData) ||
                                      !frame.call.op->is(Op::kView | Op::kDelegates));
  // A diff measures distances only between what kernels return. A kernel may pass on the result of
  // an op inside it, and reading that again would cost more than the sketch.
  values::Wanted figures = details.figures;
  figures.sketch &= !frame.call.op->is(Op::kView) || frame.call.op->is(Op::kBringsData);
  for (const auto& [tensor, position] : results) {
    TensorInfo& info = frame.call.results[position].tensor;
    if (!has_values(frame, info) || !wanted) continue;
    read(*tensor, figures, /*wait=*/details.printed, oldest_usable, info);
    const bool passed_on = frame.inside_kernel || frame.call.op->is(Op::kDelegates);
    if (!figures.sketch || passed_on) info.figures.sketch.reset();
  }
}

bool ResultFigures::has_values(const Frame& frame, const TensorInfo& tensor) {
  const Op& op = *frame.call.op;
  // With deterministic algorithms on, an allocation fills its result with NaN.
  const bool unfinished = op.is(Op::kAllocation | Op::kCollective) ||
                          (frame.parent != nullptr && frame.parent->call.op->is(Op::kAllocation));
  if (op.is(Op::kView) && frame.inside_kernel) return false;
  if (tensor.storage == 0) return !unfinished;

  const auto slot = std::ranges::find(unfilled_, tensor.storage);
  if (slot == unfilled_.end()) {
    if (unfinished) unfilled_[next_unfilled_++ % unfilled_.size()] = tensor.storage;
    return !unfinished;
  }
  // Data from outside may have the address of a storage that was freed.
  if (unfinished || (op.is(Op::kView) && !op.is(Op::kBringsData))) return false;
  if (!tensor.written || tensor.fills_storage) *slot = 0;
  return true;
}

void ResultFigures::read(const at::Tensor& tensor, values::Wanted wanted, bool wait,
                         uint64_t oldest_usable, TensorInfo& info) {
  const bool reusable = is_reusable(tensor);
  for (const Recent& recent : recent_) {
    if (reusable && recent.serial >= oldest_usable && recent.wanted.covers(wanted) &&
        recent.describes(tensor)) {
      info.figures = recent.figures;
      info.late = recent.late;
      return;
    }
  }
  fill_figures(tensor, wanted, wait, info);
  if (!reusable) return;
  if (recent_.size() == kMaxRecent) recent_.erase(recent_.begin());
  recent_.push_back({readings_++,
                     tensor.const_data_ptr(),
                     tensor.scalar_type(),
                     {tensor.sizes().begin(), tensor.sizes().end()},
                     {tensor.strides().begin(), tensor.strides().end()},
                     tensor.numel(),
                     tensor.is_contiguous(),
                     tensor.is_non_overlapping_and_dense(),
                     wanted,
                     info.figures,
                     info.late});
}

}  // namespace simple_trace::dispatch
