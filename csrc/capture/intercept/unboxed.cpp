#include <ATen/ops/_local_scalar_dense_ops.h>
#include <ATen/ops/_reshape_alias_ops.h>
#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/_unsafe_view_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addcdiv_ops.h>
#include <ATen/ops/addcmul_ops.h>
#include <ATen/ops/alias_ops.h>
#include <ATen/ops/as_strided_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/clone_ops.h>
#include <ATen/ops/contiguous_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/detach_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/empty_like_ops.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/empty_strided_ops.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/fill_ops.h>
#include <ATen/ops/item_ops.h>
#include <ATen/ops/lerp_ops.h>
#include <ATen/ops/matmul_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/narrow_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/permute_ops.h>
#include <ATen/ops/reshape_ops.h>
#include <ATen/ops/resize_ops.h>
#include <ATen/ops/resolve_conj_ops.h>
#include <ATen/ops/resolve_neg_ops.h>
#include <ATen/ops/select_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/sqrt_ops.h>
#include <ATen/ops/squeeze_ops.h>
#include <ATen/ops/t_ops.h>
#include <ATen/ops/to_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/view_ops.h>
#include <ATen/ops/zero_ops.h>

#include "capture/intercept/borrowed_values.h"
#include "capture/intercept/key.h"
#include "capture/intercept/on_key.h"

namespace simple_trace::capture {
namespace {

// Ops with the same signature share this code, which keeps the build at first use short.
template <class Signature>
class UnboxedKernel;

template <class Result, class... Arguments>
class UnboxedKernel<Result(Arguments...)> {
 public:
  using Redispatch = Result (*)(c10::DispatchKeySet, Arguments...);

  UnboxedKernel(c10::OperatorHandle op, Redispatch redispatch)
      : op_(std::move(op)), redispatch_(redispatch) {}

  Result operator()(c10::DispatchKeySet keys, Arguments... arguments) const {
    keys = keys & kBelowKey;
    RunningCall* running = begin(keys, arguments...);
    if (running == nullptr) return redispatch_(keys, std::forward<Arguments>(arguments)...);
    Result result = [&]() -> Result {
      try {
        Result made = redispatch_(keys, std::forward<Arguments>(arguments)...);
        after_launch(*running);
        return made;
      } catch (...) {
        leave_raising(*running, std::current_exception());
        throw;
      }
    }();
    leave_on_key(*running, BorrowedValues(*running->thread, result).view());
    return result;
  }

 private:
  [[nodiscard]] RunningCall* begin(c10::DispatchKeySet keys, const Arguments&... arguments) const {
    ThreadState* thread = thread_on_key();
    return thread == nullptr
               ? nullptr
               : enter(*thread, op_, keys, BorrowedValues(*thread, arguments...).view(),
                       Tensors::OutliveCall);
  }

  c10::OperatorHandle op_;
  Redispatch redispatch_;
};

template <class Op>
void register_unboxed(torch::Library& aten) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
  aten.impl(c10::toString(op.operator_name()).c_str(),
            UnboxedKernel<typename Op::schema>(op, &Op::redispatch));
}

template <class... Ops>
void register_all(torch::Library& aten) {
  (register_unboxed<Ops>(aten), ...);
}

}  // namespace

// These are the commonest calls of a transformer's training step.
void register_unboxed_kernels(torch::Library& aten) {
  using namespace at::_ops;
  register_all<_local_scalar_dense, item, _reshape_alias, _to_copy, _unsafe_view, as_strided,
               as_strided_, alias, at::_ops::clone, contiguous, copy_, detach, empty_like,
               empty_memory_format, empty_strided, expand, narrow, permute, reshape, resize_,
               resolve_conj, resolve_neg, select_int, slice_Tensor, squeeze_dim, t, to_dtype,
               transpose_int, unsqueeze, view, add_Tensor, add__Tensor, addcdiv_, addcmul_, bmm,
               div_Tensor, fill__Scalar, lerp__Scalar, matmul, mm, mul_Tensor, mul__Tensor, neg,
               at::_ops::sqrt, zero_>(aten);
}

}  // namespace simple_trace::capture
