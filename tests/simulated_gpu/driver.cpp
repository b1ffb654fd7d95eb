// The functions of CUDA's driver that torch, Triton and the tracer call. The driver uses the same
// error numbers and attribute numbers as the runtime.

#include <cuda.h>
#include <elf.h>

#include <cstring>
#include <string_view>

#include "blocks.h"
#include "gpu.h"

using namespace simulated_gpu;

namespace {

namespace tracer = simple_trace::stats::cuda;

struct Module {
  int device;
  bool has_tracers_kernel;
};

struct Function {
  int device;
  bool is_tracers;
};

std::array<int, kDevices> contexts;  // only their addresses are used

Gpu& gpu() {
  return Gpu::get();
}

// Unlike the runtime, the driver makes no context current by itself.
CUresult run(const char* name, Call call, const std::function<void()>& body = [] {}) {
  if (call == Call::Asks || this_thread().has_context)
    return static_cast<CUresult>(gpu().enter(name, call, body));
  return static_cast<CUresult>(gpu().enter(name, Call::Asks, [] {
    gpu().forbid("on a thread with no context", cudaErrorDeviceUninitialized);
  }));
}

// The part of an image that holds its kernel names. In a cubin they come before the section table,
// and PTX is all text.
std::string_view searchable_part(const void* image) {
  const auto* bytes = static_cast<const char*>(image);
  if (std::strncmp(bytes, ELFMAG, SELFMAG) != 0) return bytes;
  return {bytes, static_cast<const Elf64_Ehdr*>(image)->e_shoff};
}

void require_memory(const void* address, int device) {
  const Allocation* found = gpu().allocation_at(address);
  if (found == nullptr || (found->device != device && found->device >= 0))
    gpu().forbid("with memory that this device cannot reach", cudaErrorIllegalAddress);
}

void launch_tracers_kernel(unsigned blocks, unsigned threads, CUstream handle,
                           const tracer::Launch& launch) {
  // CUDA would allow this launch during a capture, but the tracer must not add to the program's
  // graph.
  Stream& stream = gpu().running_stream(handle);
  if (stream.device != this_thread().device)
    gpu().forbid("on another device's stream", cudaErrorInvalidResourceHandle);
  require_memory(launch.scratch, stream.device);
  require_memory(launch.results, stream.device);
  for (uint32_t i = 0; i < launch.items; ++i)
    require_memory(launch.entries[i].item.data, stream.device);
  gpu().count(kLaunches);
  gpu().count(kOwnLaunches);
  gpu().submit(stream, [=] { run_tracers_kernel(blocks, threads, launch); });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

CUresult cuInit(unsigned /*flags*/) {
  return run(__func__, Call::Asks);
}
CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}
CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_ASSERT ? "device-side assert triggered" : "simulated driver error";
  return CUDA_SUCCESS;
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return run(__func__, Call::Asks, [&] { *device = ordinal; });
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  return run(__func__, Call::Asks, [&] { *value = device_attribute(attribute); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return run(__func__, Call::Asks, [&] {
    *flags = 0;
    *active = gpu().has_context.at(device) ? 1 : 0;
  });
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return run(__func__, Call::Asks, [&] {
    gpu().has_context.at(device) = true;
    *context = reinterpret_cast<CUcontext>(&contexts.at(device));
  });
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return run(__func__, Call::Asks, [&] {
    const ThreadState& thread = this_thread();
    *context = thread.has_context ? reinterpret_cast<CUcontext>(&contexts[thread.device]) : nullptr;
  });
}
CUresult cuCtxSetCurrent(CUcontext context) {
  return run(__func__, Call::Asks, [&] {
    this_thread().has_context = context != nullptr;
    if (context != nullptr)
      this_thread().device = reinterpret_cast<int*>(context) - contexts.data();
  });
}
CUresult cuCtxGetDevice(CUdevice* device) {
  return run(__func__, Call::Uses, [&] { *device = this_thread().device; });
}
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute /*attribute*/,
                               CUdeviceptr address) {
  return run(__func__, Call::Asks, [&] {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (gpu().allocation_at(reinterpret_cast<void*>(address)) == nullptr)
      throw cudaErrorInvalidValue;
    *static_cast<CUdeviceptr*>(value) = address;
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return static_cast<CUresult>(
      cudaStreamIsCapturing(stream, reinterpret_cast<cudaStreamCaptureStatus*>(status)));
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return run(__func__, Call::Submits, [&] {
    const bool has_it = searchable_part(image).find(tracer::kKernelName) != std::string_view::npos;
    *module = reinterpret_cast<CUmodule>(new Module{this_thread().device, has_it});
  });
}
CUresult cuModuleLoad(CUmodule* module, const char* /*path*/) {
  return cuModuleLoadData(module, "");
}
CUresult cuModuleUnload(CUmodule module) {
  return static_cast<CUresult>(
      gpu().enter(__func__, Call::Asks, [&] { delete reinterpret_cast<Module*>(module); }));
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return run(__func__, Call::Uses, [&] {
    const Module& module = *reinterpret_cast<Module*>(handle);
    const bool is_tracers = std::string_view(name) == tracer::kKernelName;
    if (is_tracers && !module.has_tracers_kernel) throw cudaErrorSymbolNotFound;
    *function = reinterpret_cast<CUfunction>(new Function{module.device, is_tracers});
  });
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction /*function*/) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
           : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                                : 0;
  return run(__func__, Call::Uses);
}
CUresult cuFuncSetAttribute(CUfunction /*function*/, CUfunction_attribute /*attribute*/,
                            int /*value*/) {
  return run(__func__, Call::Uses);
}
CUresult cuFuncSetCacheConfig(CUfunction /*function*/, CUfunc_cache /*config*/) {
  return run(__func__, Call::Uses);
}

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks, unsigned /*blocks_y*/,
                        unsigned /*blocks_z*/, unsigned threads, unsigned /*threads_y*/,
                        unsigned /*threads_z*/, unsigned /*shared*/, CUstream stream,
                        void** parameters, void** /*extra*/) {
  return run(__func__, Call::Submits, [&] {
    const Function& function = *reinterpret_cast<Function*>(handle);
    if (function.device != this_thread().device)
      gpu().forbid("with another context's function", cudaErrorInvalidResourceHandle);
    if (blocks == 0 || threads == 0 || threads > 1024)
      gpu().forbid("with an impossible grid", cudaErrorInvalidValue);
    if (!function.is_tracers) return gpu().launch(stream);
    launch_tracers_kernel(blocks, threads, stream, *static_cast<tracer::Launch*>(parameters[0]));
  });
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  return cuLaunchKernel(function, config->gridDimX, 1, 1, config->blockDimX, 1, 1, 0,
                        config->hStream, parameters, extra);
}
}
// NOLINTEND(readability-identifier-naming)
