#include <ATen/Operators.h>

#include "capture/intercept/key.h"
#include "capture/intercept/on_key.h"
#include "capture/intercept/unboxed_values.h"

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
    UnboxedValues returned(*running->thread, result);
    leave_on_key(*running, returned);
    return result;
  }

 private:
  [[nodiscard]] RunningCall* begin(c10::DispatchKeySet keys, const Arguments&... arguments) const {
    ThreadState* thread = thread_on_key();
    if (thread == nullptr) return nullptr;
    UnboxedValues values(*thread, arguments...);
    return enter(*thread, op_, keys, values);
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

// These are the commonest calls in the training and inference of common models.
void register_unboxed_kernels(torch::Library& aten) {
  namespace ops = at::_ops;
  register_all<
      ops::__and___Tensor, ops::_is_all_true, ops::_local_scalar_dense, ops::_reshape_alias,
      ops::_to_copy, ops::_unsafe_view, ops::abs, ops::add_Tensor, ops::add__Tensor, ops::addcdiv_,
      ops::addcmul_, ops::addmm, ops::alias, ops::all, ops::any, ops::as_strided, ops::as_strided_,
      ops::bitwise_and_Tensor, ops::bitwise_not, ops::bmm, ops::clone, ops::contiguous, ops::copy_,
      ops::detach, ops::detach_, ops::div_Scalar, ops::div_Tensor, ops::div__Scalar,
      ops::div__Tensor, ops::empty_like, ops::empty_memory_format, ops::empty_strided,
      ops::eq_Scalar, ops::eq_Tensor, ops::exp, ops::expand, ops::fill__Scalar, ops::ge_Scalar,
      ops::gt_Scalar, ops::is_nonzero, ops::item, ops::le_Scalar, ops::lerp__Scalar,
      ops::lift_fresh, ops::linear, ops::log, ops::lt_Scalar, ops::matmul, ops::mean_dim, ops::mm,
      ops::mul_Scalar, ops::mul_Tensor, ops::mul__Tensor, ops::narrow, ops::neg, ops::permute,
      ops::pow_Tensor_Scalar, ops::relu, ops::relu_, ops::reshape, ops::resize_, ops::resolve_conj,
      ops::resolve_neg, ops::result_type_Scalar, ops::rsqrt, ops::select_int, ops::sigmoid,
      ops::silu, ops::slice_Tensor, ops::sqrt, ops::squeeze_dim, ops::sub_Tensor,
      ops::sum_dim_IntList, ops::t, ops::tanh, ops::to_dtype, ops::transpose_int, ops::unsqueeze,
      ops::view, ops::view_as, ops::zero_, ops::zeros>(aten);
  // Boxing would change what this op does, because its kernel compares its arguments' addresses.
  register_unboxed<ops::addr_out>(aten);
}

}  // namespace simple_trace::capture
