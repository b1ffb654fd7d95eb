#include "dispatch/accelerator.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include "dispatch/describe_tensor.h"

namespace simple_trace::dispatch {
namespace {

c10::Stream current_stream(c10::Device device) {
  const c10::impl::VirtualGuardImpl backend(device.type());
  return backend.getStream(device.has_index() ? device : backend.getDevice());
}

template <class Function>
Function* loaded_function(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr ? reinterpret_cast<Function*>(dlsym(handle, name)) : nullptr;
}

// For torch versions whose streams cannot be asked. Looking the functions up keeps the CUDA toolkit
// out of the build.
[[maybe_unused]] bool cuda_stream_is_capturing(const c10::Stream& stream) {
  static auto* const native_handle = loaded_function<void*(const c10::Stream*)>(
      "libc10_cuda.so", "_ZNK3c104cuda10CUDAStream6streamEv");
  static auto* const query =
      loaded_function<int(void*, int*)>("libcuda.so.1", "cuStreamIsCapturing");
  int status = 0;
  return native_handle == nullptr || query == nullptr ||
         query(native_handle(&stream), &status) != 0 || status != 0;
}

template <class Stream>
bool stream_is_capturing(const Stream& stream) {
  if constexpr (requires { stream.is_capturing(); }) {
    return stream.is_capturing();
  } else {
    return stream.device().is_cuda() && cuda_stream_is_capturing(stream);
  }
}

bool is_transfer(const Op& op) {
  const std::string_view name = op.name_without_overload();
  return name == "aten::to" || name.find("copy") != std::string_view::npos;
}

}  // namespace

bool runs_eagerly(c10::Device device) {
  return device.is_cuda() || device.is_xpu() || device.is_mps() || device.is_hip() ||
         device.is_mtia() || device.is_privateuseone();
}

bool is_capturing(c10::Device device) {
  return stream_is_capturing(current_stream(device));
}

void wait_for_stream(c10::Device device) {
  if (runs_eagerly(device) && !is_capturing(device)) current_stream(device).synchronize();
}

std::optional<c10::Device> accelerator_of(const Operator& serving,
                                          c10::ArrayRef<c10::IValue> arguments) {
  const c10::BackendComponent backend = serving.keys.highestBackendKey();
  if (backend <= c10::BackendComponent::CPUBit || backend == c10::BackendComponent::MetaBit ||
      serving.keys.has(c10::DispatchKey::Python)) {
    return std::nullopt;  // a subclass may only claim to be on a device
  }
  std::optional<c10::Device> found;
  const auto consider = [&](c10::Device device) {
    if (!device.is_cpu() && !device.is_meta()) found = device;
  };
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice()) consider(argument.toDevice());
    for_each_tensor(argument, [&](const at::Tensor& tensor) { consider(own_device(tensor)); });
  }
  return found;
}

// torch's cpu_fallback begins with aten::_to_cpu. A fallback written by hand calls the same op
// anew.
void note_cpu_fallback(const Frame& frame) {
  Frame* parent = frame.parent;
  if (parent == nullptr || !parent->accelerator) return;
  const Op& inner = *frame.call.op;
  const Op& outer = *parent->call.op;
  const bool again_on_cpu = frame.serving.backend == c10::DispatchKey::CPU &&
                            inner.name_without_overload() == outer.name_without_overload() &&
                            !outer.is(Op::kAllocation | Op::kView) && !is_transfer(outer);
  if (again_on_cpu || inner.name.text() == "aten::_to_cpu") parent->call.fell_back_to_cpu = true;
}

}  // namespace simple_trace::dispatch
