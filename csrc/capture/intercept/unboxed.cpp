#include <ATen/Operators.h>

#include <unordered_map>

#include "capture/intercept/key.h"
#include "capture/intercept/on_key.h"
#include "capture/intercept/unboxed_values.h"

namespace simple_trace::capture {
namespace {

template <class Signature>
class UnboxedKernel;

template <class Result, class... Arguments>
class UnboxedKernel<Result(Arguments...)> {
 public:
  // Throws c10::Error if the op has another signature.
  explicit UnboxedKernel(const c10::OperatorHandle& op) : op_(op.typed<Result(Arguments...)>()) {}

  Result operator()(c10::DispatchKeySet keys, Arguments... arguments) const {
    keys = keys & kBelowKey;
    RunningCall* running = begin(keys, arguments...);
    Result result = [&]() -> Result {
      try {
        Result made = op_.redispatch(keys, std::forward<Arguments>(arguments)...);
        if (running != nullptr) after_launch(*running);
        return made;
      } catch (...) {
        if (running != nullptr) leave_raising(*running, std::current_exception());
        throw;
      }
    }();
    if (running == nullptr) return result;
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

  c10::TypedOperatorHandle<Result(Arguments...)> op_;
};

template <class Signature>
void register_kernel(torch::Library& aten, const c10::OperatorHandle& op) {
  aten.impl(c10::toString(op.operator_name()).c_str(), UnboxedKernel<Signature>(op));
}

// Equal for schemas from which torch generates the same C++ signature.
uint64_t hash_of_types(const c10::FunctionSchema& schema) {
  uint64_t hash = extend_hash(Digest::kOfNothing, schema.returns().size());
  for (const auto* values : {&schema.arguments(), &schema.returns()}) {
    for (const c10::Argument& value : *values) {
      const bool is_written = value.alias_info() != nullptr && value.alias_info()->isWrite();
      for (const c10::Type* type = value.real_type().get(); type != nullptr;
           type = type->containedTypes().empty() ? nullptr : type->containedTypes()[0].get()) {
        hash = extend_hash(hash, static_cast<uint64_t>(type->kind()), is_written ? 1 : 0);
      }
    }
  }
  return hash;
}

template <class... Examples>
void register_ops_like(torch::Library& aten) {
  auto& dispatcher = c10::Dispatcher::singleton();
  const std::unordered_map<uint64_t, decltype(&register_kernel<at::Tensor()>)> by_types{
      {hash_of_types(
           dispatcher.findSchemaOrThrow(Examples::name, Examples::overload_name).schema()),
       register_kernel<typename Examples::schema>}...};
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    const auto found = op ? by_types.find(hash_of_types(op->schema())) : by_types.end();
    try {
      if (found != by_types.end()) found->second(aten, *op);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the fallback serves it
      // A few ops, such as resize_as_sparse_, take what they write to as a const reference.
    }
  }
}

}  // namespace

// Each signature lengthens the build at first use, so these are only those of the commonest calls
// in the training and inference of common models. addr_out must be among them: its kernel compares
// its arguments' addresses, so boxing would change what it does.
void register_unboxed_kernels(torch::Library& aten) {
  namespace ops = at::_ops;
  register_ops_like<
      ops::_reshape_alias, ops::_softmax, ops::_to_copy, ops::add_Tensor, ops::add__Tensor,
      ops::addcmul_, ops::addmm, ops::addr_out, ops::amax, ops::as_strided, ops::as_strided_,
      ops::clone, ops::contiguous, ops::copy_, ops::dropout, ops::empty_like,
      ops::empty_memory_format, ops::empty_strided, ops::expand, ops::fill__Scalar, ops::is_nonzero,
      ops::item, ops::linear, ops::mul_Scalar, ops::mul_Tensor, ops::mul__Tensor, ops::narrow,
      ops::neg, ops::permute, ops::resize_, ops::result_type_Scalar, ops::select_int,
      ops::slice_Tensor, ops::softmax_int, ops::sum, ops::sum_dim_IntList, ops::to_dtype,
      ops::transpose_int, ops::unsqueeze, ops::view, ops::zero_, ops::zeros>(aten);
}

}  // namespace simple_trace::capture
