#include "dispatch/describe/operators.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <string_view>

#include "event/call.h"

namespace simple_trace::dispatch {
namespace {

using Key = c10::DispatchKey;

constexpr c10::DispatchKeySet kBackendKeys{c10::DispatchKeySet::FULL_AFTER, Key::BackendSelect};

bool is_autograd(Key key) {
  return c10::isIncludedInAlias(key, Key::Autograd);
}

bool transforms(const c10::OperatorHandle& op, Key key) {
  if (is_autograd(key) || key == Key::ADInplaceOrView || key == Key::Tracer ||
      key == Key::PythonTLSSnapshot) {
    return false;
  }
  if (op.hasKernelForDispatchKey(key)) return !op.isKernelFallthroughKernel(key);
  constexpr Key kWithFallbacks[] = {Key::FuncTorchDynamicLayerFrontMode,
                                    Key::FuncTorchDynamicLayerBackMode,
                                    Key::FuncTorchBatched,
                                    Key::Batched,
                                    Key::Functionalize,
                                    Key::Conjugate,
                                    Key::Negative,
                                    Key::ZeroTensor,
                                    Key::Python};
  return std::ranges::count(kWithFallbacks, key) > 0;
}

// In the dispatcher's own order of preference.
Key backend_kernel(const c10::OperatorHandle& op, Key backend) {
  if (has_own_kernel(op, backend)) return backend;
  for (const Key alias :
       {Key::CompositeExplicitAutogradNonFunctional, Key::CompositeExplicitAutograd,
        Key::CompositeImplicitAutogradNestedTensor, Key::CompositeImplicitAutograd}) {
    const bool covers = backend == Key::Undefined
                            ? alias != Key::CompositeImplicitAutogradNestedTensor
                            : c10::isIncludedInAlias(backend, alias);
    if (covers && op.hasKernelForDispatchKey(alias)) return alias;
  }
  return backend;  // its fallback, if it has one
}

}  // namespace

bool has_own_kernel(const c10::OperatorHandle& op, Key key) {
  return key != Key::Undefined && op.hasKernelForDispatchKey(key);
}

Kernel kernel_serving(const c10::OperatorHandle& op, c10::DispatchKeySet keys) {
  const Key backend = (keys & kBackendKeys).highestPriorityTypeId();
  const Key last = backend_kernel(op, backend);
  const bool composite =
      last == Key::CompositeImplicitAutograd || last == Key::CompositeImplicitAutogradNestedTensor;
  while (keys.highestFunctionalityKey() > Key::BackendSelect) {
    const Key key = keys.highestPriorityTypeId();
    // An implicit composite also stands in for autograd, so nothing below that sees the op.
    if (composite && is_autograd(key) && !op.hasKernelForDispatchKey(key) &&
        !op.hasKernelForDispatchKey(Key::Autograd)) {
      break;
    }
    if (transforms(op, key)) return {key, backend, true};
    keys = keys.remove(key);
  }
  return {last, backend, composite};
}

namespace {

bool is_aten_op(const c10::OperatorHandle& op, std::initializer_list<std::string_view> names) {
  constexpr std::string_view kAten = "aten::";
  const std::string_view name = op.operator_name().name;
  return name.starts_with(kAten) && std::ranges::count(names, name.substr(kAten.size())) > 0;
}

bool is_allocation(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name.starts_with("aten::empty") || name.starts_with("aten::_empty") ||
         name.starts_with("aten::new_empty") || name == "inductor::_alloc_from_pool" ||
         is_aten_op(op, {"resize_", "resize", "resize_as_", "resize_as", "_resize_output_"});
}

bool is_view(const c10::OperatorHandle& op) {
  // These may return their argument, but programs call them for the copy.
  if (is_aten_op(op, {"to", "contiguous", "pin_memory"})) return false;
  const auto& returns = op.schema().returns();
  const c10::AliasInfo* alias = returns.empty() ? nullptr : returns.front().alias_info();
  return (alias != nullptr && !alias->isWrite()) || op.hasTag(at::Tag::inplace_view) ||
         is_aten_op(op, {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk",
                         "view_as", "expand_as", "reshape_as"}) ||
         op.operator_name().name == "inductor::_reinterpret_tensor";
}

// Its tensors get their values only now, so it counts as writing them.
bool is_wait(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name == "_c10d_functional::wait_tensor" || name == "_c10d_functional::wait_tensors";
}

// Ops that hand values to the program or choose by them, and the one that starts backward().
bool examines(const c10::OperatorHandle& op) {
  const bool gives_indices = is_aten_op(op, {"max", "min"}) && op.schema().returns().size() == 2;
  return gives_indices || is_aten_op(op, {"_local_scalar_dense", "resolve_neg", "argmax", "argmin",
                                          "topk", "sort", "kthvalue", "multinomial", "ones_like"});
}

bool is_collective(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return (name.starts_with("c10d::") || name.starts_with("_c10d_functional")) && !is_wait(op) &&
         name.find("_wrap") == std::string::npos;
}

bool overwrites(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (name.starts_with("c10d::"))
    return name.find("allreduce") == std::string::npos && name != "c10d::broadcast_" &&
           name != "c10d::reduce_";
  return is_wait(op) || std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out) ||
         is_aten_op(op, {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_",
                         "exponential_", "_foreach_copy_", "_foreach_zero_"});
}

}  // namespace

uint16_t traits_of(const c10::OperatorHandle& op) {
  if (is_allocation(op)) return Op::kAllocation;
  if (is_aten_op(op, {"lift_fresh"})) return Op::kView | Op::kBringsData;
  const uint16_t examining = examines(op) ? Op::kExamines : 0;
  if (is_view(op) && !is_wait(op)) return Op::kView | examining;
  return (is_collective(op) ? Op::kCollective : 0) | (overwrites(op) ? Op::kOverwrites : 0) |
         examining;
}

bool writes_to(const c10::OperatorHandle& op, const c10::Argument& argument) {
  if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) {
    return !is_aten_op(op, {"record_stream"});
  }
  // These write without declaring it. A c10d op fills its first argument, send aside.
  const std::string& name = op.operator_name().name;
  if (name.starts_with("c10d::") || is_wait(op)) {
    return name != "c10d::send" && &argument == op.schema().arguments().data();
  }
  return argument.name().starts_with("running_") &&
         is_aten_op(op, {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm",
                         "batch_norm_update_stats", "batch_norm_gather_stats_with_counts"});
}

bool ignores_values(const c10::OperatorHandle& op) {
  // clang-format off
  return is_allocation(op) || is_aten_op(op, {
      "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like",
      "new_zeros", "new_ones", "new_full", "_new_zeros_with_same_feature_meta", "record_stream",
      "is_pinned", "is_same_size", "is_set_to", "_has_same_storage_numel",
      "_assert_tensor_metadata"});
  // clang-format on
}

bool makes_zeros(const c10::OperatorHandle& op) {
  return is_aten_op(op, {"zero_", "zeros", "zeros_like", "new_zeros", "_foreach_zero_"});
}

// A list, since being composite proves nothing: some such kernels write through raw pointers.
bool passes_results_on(const c10::OperatorHandle& op) {
  // clang-format off
  return op.operator_name().name.starts_with("aten::_foreach_") || is_aten_op(op, {
      "linear", "matmul", "einsum", "embedding", "embedding_backward", "dropout", "relu", "relu_",
      "conv1d", "conv2d", "conv3d", "convolution", "_convolution", "max_pool2d", "layer_norm",
      "batch_norm", "_batch_norm_impl_index", "group_norm", "softmax", "log_softmax",
      "scaled_dot_product_attention", "cross_entropy_loss", "nll_loss", "nll_loss_nd",
      "to", "_to_copy", "contiguous", "clone", "zeros", "zeros_like", "new_zeros", "zero_", "ones",
      "ones_like", "full", "full_like", "randn", "rand", "select_backward", "slice_backward"});
  // clang-format on
}

namespace {

std::atomic<uint64_t> deleted_operators{0};

struct DeletionCounter final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle& /*op*/) override {}
  void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override { ++deleted_operators; }
};

Schema read_schema(const c10::OperatorHandle& handle) {
  Schema schema;
  schema.name = Symbol(c10::toString(handle.operator_name()));
  for (const c10::Argument& argument : handle.schema().arguments()) {
    c10::TypePtr type = argument.real_type();
    if (const auto* optional = type->castRaw<c10::OptionalType>())
      type = optional->getElementType();
    if (argument.name() == "non_blocking") schema.non_blocking = schema.arguments.size();
    const bool written = writes_to(handle, argument);
    schema.arguments.push_back({Symbol(argument.name()), type->kind(), written});
  }
  schema.traits = traits_of(handle);
  schema.is_aten = schema.name.text().starts_with("aten::");
  schema.takes_tensor_options = handle.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect);
  schema.ignores_values = ignores_values(handle);
  schema.makes_zeros = makes_zeros(handle);
  schema.passes_results_on = passes_results_on(handle);
  return schema;
}

// A factory's backend comes from its dtype, layout and device arguments, as in BackendSelect.
c10::DispatchKeySet keys_from_options(const Schema& schema, c10::ArrayRef<c10::IValue> arguments) {
  std::optional<c10::ScalarType> dtype;
  std::optional<c10::Layout> layout;
  std::optional<c10::Device> device;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    const c10::TypeKind type = schema.arguments[i].type;
    if (value.isDevice()) device = value.toDevice();
    if (value.isInt() && type == c10::TypeKind::ScalarTypeType) dtype = value.toScalarType();
    if (value.isInt() && type == c10::TypeKind::LayoutType) layout = value.toLayout();
  }
  try {
    return c10::DispatchKeySet(c10::computeDispatchKey(dtype, layout, device));
  } catch (const c10::Error&) {
    return {};  // the op is about to raise the same error
  }
}

}  // namespace

Operator Operators::find(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                         c10::ArrayRef<c10::IValue> arguments) {
  std::unique_ptr<Known>& known = by_address_[std::hash<c10::OperatorHandle>{}(handle)];
  const uint64_t deletions = deleted_operators.load(std::memory_order_relaxed);
  if (!known || known->deletions != deletions) [[unlikely]] {
    if (known) outdated_.push_back(std::move(known));
    known = std::make_unique<Known>(Known{read_schema(handle), {}, deletions});
  }
  const Schema& schema = known->schema;
  if (schema.takes_tensor_options) keys = keys | keys_from_options(schema, arguments);

  auto& servings = known->servings;
  if (const auto found = std::ranges::find(servings, keys, &Operator::keys);
      found != servings.end()) {
    // Kernels come and go unannounced, so look again unless this is one of torch's own.
    const bool settled = schema.is_aten && found->backend == c10::DispatchKey::CPU;
    if (settled || found->has_backend_kernel == has_own_kernel(handle, found->backend))
      return *found;
    servings.erase(found);
  }
  const Kernel kernel = kernel_serving(handle, keys);
  const bool torch_kernel = !kernel.delegates && (schema.traits & Op::kView) == 0 &&
                            (schema.is_aten || schema.name.text().starts_with("c10d::"));
  const auto traits =
      static_cast<uint16_t>(schema.traits | (kernel.delegates ? Op::kDelegates : 0) |
                            (torch_kernel ? Op::kTorchKernel : 0));
  const Op& op = Op::intern(schema.name, Symbol(c10::toString(kernel.key)), traits);
  servings.push_back({&schema, &op, keys, kernel.backend, has_own_kernel(handle, kernel.backend)});
  return servings.back();
}

Operator outside_operator(const OutsideOp& op, c10::DispatchKeySet keys, size_t arguments,
                          Schema& schema) {
  schema.name = op.op->name;
  schema.arguments.clear();
  for (size_t i = 0; i < arguments; ++i) {
    const auto declared = i < op.arguments.size() ? op.arguments[i] : OutsideOp::Argument{};
    schema.arguments.push_back({declared.name, c10::TypeKind::AnyType, declared.written});
  }
  return {&schema, op.op, keys, c10::DispatchKey::Undefined, false};
}

void watch_operator_registry() {
  [[maybe_unused]] static const auto* const registration = new c10::RegistrationHandleRAII(
      c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<DeletionCounter>()));
}

}  // namespace simple_trace::dispatch
