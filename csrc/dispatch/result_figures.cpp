#include "dispatch/result_figures.h"

#include <algorithm>

#include "dispatch/accelerator.h"
#include "dispatch/input_figures.h"
#include "dispatch/known_storages.h"
#include "dispatch/plain_tensor.h"
#include "dispatch/readings.h"

namespace simple_trace::dispatch {
namespace {

using values::Role;
using Awaits = KnownStorages::Awaits;

constexpr size_t kMaxRecent = 8;
// A program may reserve far more memory than it will ever touch.
constexpr size_t kMaxUnwrittenBytesOnHost = 256 << 20;

bool is_reusable(const at::Tensor& tensor) {
  return is_plain(tensor) && !tensor.is_conj() && !tensor.is_neg() && is_readable(tensor);
}

// Whether it merely hands on memory that something else has filled.
bool passes_on(const Op& op) {
  return op.is(Op::kView | Op::kDelegates) && !op.is(Op::kBringsData);
}

Awaits awaited_by(const Frame& frame, const at::Tensor& tensor) {
  const Op& op = *frame.call.op;
  // With deterministic algorithms on, an allocation fills its result with NaN.
  if (op.is(Op::kAllocation) ||
      (frame.parent != nullptr && frame.parent->call.op->is(Op::kAllocation))) {
    return Awaits::FirstWrite;
  }
  if (op.is(Op::kCollective)) return Awaits::Collective;
  return frame.copies_late && tensor.is_cpu() ? Awaits::CopyToHost : Awaits::Nothing;
}

// Whether a result's memory holds its values yet. Keeps track of that as a side effect.
bool has_values(Frame& frame, const at::Tensor& tensor, TensorInfo& info) {
  const Op& op = *frame.call.op;
  const Awaits awaits = awaited_by(frame, tensor);
  if (frame.inside_kernel && op.is(Op::kView)) return false;
  if (passes_on(op) && op.is(Op::kAllocation | Op::kCollective)) return false;
  if (frame.inside_kernel || info.storage == 0) return awaits == Awaits::Nothing;

  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  const std::lock_guard lock(process::mutex());
  KnownStorages& known = KnownStorages::of_session(frame.lane->session().id);
  if (passes_on(op)) {
    KnownStorages::Entry* entry = known.find(storage);
    if (entry == nullptr) return true;
    // A composite may have filled what it allocated through a pointer.
    if (entry->awaits == Awaits::FirstWrite && !op.is(Op::kView)) {
      if (!info.written || info.fills_storage) entry->awaits = Awaits::Nothing;
      return true;
    }
    return entry->awaits == Awaits::Nothing &&
           !entry->was_written_on_another_stream(tensor.device());
  }
  const auto [entry, is_new] = known.meet(storage, frame);
  info.is_new = is_new;
  // A custom op may return what a collective or a copy inside it has yet to fill.
  const bool custom = !op.is(Op::kTorchKernel | Op::kOverwrites);
  if (awaits == Awaits::Nothing && custom && entry->is_in_flight()) return false;
  if (awaits != Awaits::Nothing || !info.written || info.fills_storage) entry->awaits = awaits;
  if (info.fills_storage || entry->is_in_flight())
    entry->shown_in = entry->awaits == Awaits::Nothing ? known.epoch : 0;
  if (runs_eagerly(tensor.device())) entry->stream = current_stream(tensor.device()).id();
  return awaits == Awaits::Nothing;
}

// Memory that the program or an extension has allocated may be written with no op.
bool may_be_written_unseen(const Frame& frame, const at::Tensor& tensor, const TensorInfo& info) {
  return frame.call.op->is(Op::kAllocation) && !frame.inside_kernel && !info.written &&
         (frame.parent == nullptr || !frame.parent->serving.schema->is_aten) && info.storage != 0 &&
         (tensor.is_floating_point() || tensor.is_complex()) &&
         (!tensor.is_cpu() || tensor.nbytes() <= kMaxUnwrittenBytesOnHost);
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
  // A view changes nothing, but the kernel that asked for it may have written through a pointer. On
  // an accelerator no composite of torch's does.
  const auto only_calls_ops = [](const Frame& f) {
    const Schema& schema = *f.serving.schema;
    const bool listed = schema.passes_results_on ||
                        (f.accelerator && schema.is_aten && f.call.op->is(Op::kDelegates));
    return f.call.op->is(Op::kView) || (listed && !f.serving.keys.has(c10::DispatchKey::Python));
  };
  if (!only_calls_ops(frame)) forget_readings();
  uint64_t oldest_usable = frame.readings_before;
  if (frame.call.op->is(Op::kView)) {
    for (const Frame* f = frame.parent; f != nullptr && only_calls_ops(*f); f = f->parent) {
      oldest_usable = f->readings_before;
    }
  }
  const Op& op = *frame.call.op;
  // The search for NaN follows storages, so it needs neither views nor what composites pass on.
  if (details.only_for_nan && passes_on(op)) return;
  // A diff measures distances only between what kernels return. A kernel may pass on the result of
  // an op inside it, and reading that again would cost more than the sketch.
  values::Wanted figures = details.figures;
  figures.sketch &= !op.is(Op::kView) || op.is(Op::kBringsData);
  // On an accelerator each reading is a launch, which only text is worth for what no analysis uses.
  const bool worth_a_launch = details.printed || !(passes_on(op) || frame.inside_kernel);

  Readings readings(details);
  c10::SmallVector<const DescribedTensor*, 8> fresh;
  bool in_doubt = frame.copies_late && !results.empty() && results.front().tensor->is_cpu();
  for (const DescribedTensor& result : results) {
    const at::Tensor& tensor = *result.tensor;
    TensorInfo& info = frame.call.results[result.position].tensor;
    if (!has_values(frame, tensor, info)) {
      if (details.for_analysis && figures.summary && may_be_written_unseen(frame, tensor, info))
        readings.add(tensor, {.summary = true}, Role::Unwritten, info);
    } else if (frame.shown && !reuse(tensor, figures, oldest_usable, info) &&
               (worth_a_launch || own_device(tensor).is_cpu())) {
      const Role role = passes_on(op) ? Role::View : Role::Result;
      if (frame.serving.schema->makes_zeros) {
        readings.add_zeros(tensor, figures, role, info);
      } else {
        readings.add(tensor, figures, role, info);
      }
      fresh.push_back(&result);
    }
    in_doubt |= info.figures.summary && !info.figures.summary->all_finite();
  }
  add_unread_inputs(frame, in_doubt, readings);
  readings.send();

  for (const DescribedTensor* result : fresh)
    remember(*result->tensor, figures, frame.call.results[result->position].tensor);
  if (figures.sketch && !frame.inside_kernel && !op.is(Op::kDelegates)) return;
  for (const DescribedTensor& result : results)
    frame.call.results[result.position].tensor.figures.sketch.reset();
}

bool ResultFigures::reuse(const at::Tensor& tensor, values::Wanted wanted, uint64_t oldest_usable,
                          TensorInfo& info) const {
  if (recent_.empty() || !is_reusable(tensor)) return false;
  const auto found = std::ranges::find_if(recent_, [&](const Recent& recent) {
    return recent.serial >= oldest_usable && recent.wanted.covers(wanted) &&
           recent.describes(tensor);
  });
  if (found == recent_.end()) return false;
  info.figures = found->figures;
  info.late = found->late;
  return true;
}

void ResultFigures::remember(const at::Tensor& tensor, values::Wanted wanted,
                             const TensorInfo& info) {
  if (!is_reusable(tensor)) return;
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
