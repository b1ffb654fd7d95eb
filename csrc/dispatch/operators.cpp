#include "dispatch/operators.h"

#include <algorithm>
#include <atomic>

#include "dispatch/kernel_name.h"
#include "dispatch/op_traits.h"

namespace simple_trace::dispatch {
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
