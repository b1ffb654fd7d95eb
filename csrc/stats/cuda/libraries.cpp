#include "stats/cuda/libraries.h"

#include <dlfcn.h>
#include <linux/limits.h>

#include <algorithm>
#include <optional>

#include "base/leaked_singleton.h"

namespace simple_trace::stats::cuda {
namespace {

void* loaded(const char* name) {
  return dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
}

// Looks up each function as the dynamic linker would for `library`, so that the tracer and torch
// use the same copy.
class Finder {
 public:
  explicit Finder(void* library) : library_(library), complete_(library != nullptr) {}

  template <class Function>
  void operator()(Function*& function, const std::string& name) {
    if (!complete_) return;
    void* address = dlsym(RTLD_DEFAULT, name.c_str());
    function =
        reinterpret_cast<Function*>(address != nullptr ? address : dlsym(library_, name.c_str()));
    complete_ = function != nullptr;
  }
  [[nodiscard]] bool complete() const { return complete_; }

 private:
  void* library_;
  bool complete_;
};

// The library through which torch itself reaches its NVRTC.
void* torchs_nvrtc() {
  void* torch = loaded("libtorch_cuda.so");
  char folder[PATH_MAX];
  if (torch == nullptr || dlinfo(torch, RTLD_DI_ORIGIN, folder) != 0) return nullptr;
  if (dlsym(torch, "nvrtcVersion") != nullptr) return torch;
  return dlopen((std::string(folder) + "/libcaffe2_nvrtc.so").c_str(), RTLD_LAZY);
}

}  // namespace

const Streams* Streams::get() {
  const auto& found = leaked_singleton([] {
    Streams table{};
    void* rocm = loaded("libtorch_hip.so");
    const std::string api = rocm != nullptr ? "hip" : "cuda";
    Finder find(rocm != nullptr ? rocm : loaded("libtorch_cuda.so"));
    find(table.current, "aoti_torch_get_current_cuda_stream");
    find(table.is_capturing, api + "StreamIsCapturing");
    find(table.exchange_capture_mode, api + "ThreadExchangeStreamCaptureMode");
    find(table.synchronize, api + "StreamSynchronize");
    find(table.take_last_error, api + "GetLastError");
    find(table.error_text, api + "GetErrorString");
    return find.complete() ? std::optional(table) : std::nullopt;
  });
  return found ? &*found : nullptr;
}

const Runtime* Runtime::get() {
  const auto& found = leaked_singleton([] {
    Runtime table{};
    Finder in_runtime(loaded("libtorch_cuda.so"));
    in_runtime(table.set_device, "cudaSetDevice");
    in_runtime(table.device_attribute, "cudaDeviceGetAttribute");
    in_runtime(table.allocate, "cudaMalloc");
    in_runtime(table.allocate_on_host, "cudaHostAlloc");
    in_runtime(table.free, "cudaFree");
    in_runtime(table.fill, "cudaMemsetAsync");
    Finder in_driver(loaded("libcuda.so.1"));
    in_driver(table.current_context, "cuCtxGetCurrent");
    in_driver(table.load_module, "cuModuleLoadData");
    in_driver(table.find_function, "cuModuleGetFunction");
    in_driver(table.launch, "cuLaunchKernel");
    return in_runtime.complete() && in_driver.complete() ? std::optional(table) : std::nullopt;
  });
  return found ? &*found : nullptr;
}

const Nvrtc* Nvrtc::get() {
  const auto& found = leaked_singleton([] {
    Nvrtc table{};
    Finder find(torchs_nvrtc());
    find(table.version, "nvrtcVersion");
    find(table.count_architectures, "nvrtcGetNumSupportedArchs");
    find(table.list_architectures, "nvrtcGetSupportedArchs");
    find(table.create, "nvrtcCreateProgram");
    find(table.compile, "nvrtcCompileProgram");
    find(table.destroy, "nvrtcDestroyProgram");
    for (const auto& [output, name] : {std::pair{&table.log, "nvrtcGetProgramLog"},
                                       {&table.cubin, "nvrtcGetCUBIN"},
                                       {&table.ptx, "nvrtcGetPTX"}}) {
      find(output->size, std::string(name) + "Size");
      find(output->copy, name);
    }
    return find.complete() ? std::optional(table) : std::nullopt;
  });
  return found ? &*found : nullptr;
}

CudaError take_failure(int error) {
  constexpr int kOutOfMemory = 2;
  constexpr int kLasting[] = {214, 220, 700, 702, 710, 714, 715, 716, 717, 718, 719};
  Streams::get()->take_last_error();
  return {error == kOutOfMemory                     ? Gap::NoMemory
          : std::ranges::count(kLasting, error) > 0 ? Gap::DeviceError
                                                    : Gap::Unreadable,
          "error " + std::to_string(error) + ", " + Streams::get()->error_text(error)};
}

}  // namespace simple_trace::stats::cuda
