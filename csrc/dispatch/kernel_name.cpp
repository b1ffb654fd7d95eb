#include "dispatch/kernel_name.h"

#include <algorithm>
#include <optional>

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

}  // namespace simple_trace::dispatch
