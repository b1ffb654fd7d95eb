#include "dispatch/result_figures.h"

#include <algorithm>
#include <atomic>

#include "dispatch/plain_tensor.h"
#include "sinks/messages.h"

namespace simple_trace::dispatch {
namespace {

constexpr size_t kMaxRecent = 8;

bool fills_storage(const at::Tensor& tensor) {
  return tensor.nbytes() >= tensor.storage().nbytes();
}

bool is_reusable(const at::Tensor& tensor) {
  return is_plain(tensor) && !tensor.is_conj() && !tensor.is_neg() && is_readable(tensor);
}

// A backend may lack an op, or memory, for the reductions. The rest of the trace is still of use.
values::Figures read_or_report(const at::Tensor& tensor, values::Wanted wanted) {
  try {
    const auto reading = Reading::start(tensor, wanted);
    return reading ? reading->figures() : values::Figures{};
  } catch (const c10::Error& error) {
    static std::atomic<bool> reported{false};
    const std::string_view reason = error.what_without_backtrace();
    if (!reported.exchange(true)) {
      report(c10::str("some values on ", own_device(tensor),
                      " cannot be read and are left out: ", reason.substr(0, reason.find('\n'))));
    }
    return {};
  }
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
                         values::Wanted wanted) {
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
  for (const auto& [tensor, position] : results) {
    if (has_values(frame, *tensor) && frame.shown) {
      frame.call.results[position].tensor.figures = read(*tensor, wanted, oldest_usable);
    }
  }
}

bool ResultFigures::has_values(const Frame& frame, const at::Tensor& tensor) {
  const Op& op = *frame.call.op;
  // With deterministic algorithms on, an allocation fills its result with NaN.
  const bool unfinished = op.is(Op::kAllocation | Op::kCollective) ||
                          (frame.parent != nullptr && frame.parent->call.op->is(Op::kAllocation));
  if (op.is(Op::kView) && frame.inside_kernel) return false;
  if (!is_plain(tensor) || !tensor.has_storage()) return !unfinished;

  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  const auto slot = std::ranges::find(unfilled_, storage);
  if (slot == unfilled_.end()) {
    if (unfinished) unfilled_[next_unfilled_++ % unfilled_.size()] = storage;
    return !unfinished;
  }
  // lift_fresh brings data from outside, perhaps at the address of a storage that was freed.
  if (unfinished || (op.is(Op::kView) && op.name.text() != "aten::lift_fresh")) return false;
  if (!frame.serving.schema->writes || fills_storage(tensor)) *slot = nullptr;
  return true;
}

values::Figures ResultFigures::read(const at::Tensor& tensor, values::Wanted wanted,
                                    uint64_t oldest_usable) {
  if (!is_reusable(tensor)) return read_or_report(tensor, wanted);
  for (const Recent& recent : recent_) {
    if (recent.serial >= oldest_usable && recent.wanted == wanted && recent.describes(tensor)) {
      return recent.figures;
    }
  }
  const values::Figures figures = read_or_report(tensor, wanted);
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
                     figures});
  return figures;
}

}  // namespace simple_trace::dispatch
