// The functions of CUDA's runtime that torch calls.

#include <dlfcn.h>

#include <cstring>
#include <utility>

#include "gpu.h"

using namespace simulated_gpu;

namespace {

using Graph = std::vector<Work>;

Gpu& gpu() {
  return Gpu::get();
}

cudaError_t run(const char* name, Call call, const std::function<void()>& body = [] {}) {
  const cudaError_t error = gpu().enter(name, call, body);
  if (error != cudaSuccess) this_thread().last_error = error;
  return error;
}

Event& event_of(cudaEvent_t handle) {
  return *reinterpret_cast<Event*>(handle);
}

Mark mark_of(cudaEvent_t handle) {
  const Event& event = event_of(handle);
  if (!event.capture) return event.mark;
  event.capture->invalidated = true;
  gpu().forbid("with an event that was recorded in a capture", cudaErrorCapturedEvent);
}

// A copy from pageable host memory reads it immediately, and a copy to it makes the host wait.
void copy(void* to, const void* from, size_t bytes, cudaStream_t handle) {
  gpu().count(kCopies);
  Stream& stream = gpu().stream(handle);
  if (gpu().allocation_at(from) == nullptr) {
    const auto* first = static_cast<const char*>(from);
    gpu().submit(stream, [to, staged = std::string(first, bytes)] {
      std::memcpy(to, staged.data(), staged.size());
    });
  } else {
    gpu().submit(stream, [=] { std::memmove(to, from, bytes); });
  }
  if (gpu().allocation_at(to) == nullptr) gpu().wait(gpu().running_stream(handle).end());
}

cudaStreamCaptureStatus capture_status(const Stream& stream) {
  if (!stream.capture) return cudaStreamCaptureStatusNone;
  return stream.capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                     : cudaStreamCaptureStatusActive;
}

int unsupported() {
  return cudaErrorNotSupported;
}

thread_local cudaStream_t configured_stream = nullptr;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {

// Errors

cudaError_t cudaGetLastError() {
  return std::exchange(this_thread().last_error, cudaSuccess);
}
cudaError_t cudaPeekAtLastError() {
  return this_thread().last_error;
}

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  gpu();  // this initialises CUDA, after which a forked child may not use it
  *count = kDevices;
  return cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) {
  return run(__func__, Call::Asks, [&] { *device = this_thread().device; });
}
cudaError_t cudaSetDevice(int device) {
  return run(__func__, Call::Asks, [&] {
    if (device < 0 || device >= kDevices) throw cudaErrorInvalidDevice;
    this_thread().device = device;
    this_thread().has_context = gpu().has_context[device] = true;
  });
}
cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  return run(__func__, Call::Asks, [&] { *value = device_attribute(attribute); });
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  cudaDeviceProp& p = *properties = {.name = "Simulated GPU"};
  p.totalGlobalMem = kMemoryBytes;
  p.major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  p.minor = device_attribute(cudaDevAttrComputeCapabilityMinor);
  p.multiProcessorCount = device_attribute(cudaDevAttrMultiProcessorCount);
  p.warpSize = device_attribute(cudaDevAttrWarpSize);
  p.maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  p.maxThreadsPerMultiProcessor = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p.maxBlocksPerMultiProcessor = device_attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p.regsPerBlock = p.regsPerMultiprocessor = device_attribute(cudaDevAttrMaxRegistersPerBlock);
  p.sharedMemPerBlock = device_attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p.sharedMemPerBlockOptin = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p.sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p.l2CacheSize = device_attribute(cudaDevAttrL2CacheSize);
  p.memoryBusWidth = device_attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; ++axis) {
    p.maxThreadsDim[axis] = device_attribute(cudaDevAttrMaxBlockDimX + axis);
    p.maxGridSize[axis] = device_attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return run(__func__, Call::Asks);
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int /*device*/, int /*peer*/) {
  return run(__func__, Call::Asks, [&] { *can = 0; });
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return run(__func__, Call::Asks, [&] { *least = 0, *greatest = -3; });
}
cudaError_t cudaDeviceSynchronize() {
  return run(__func__, Call::Blocks, [] {
    for (Stream* stream : gpu().streams) {
      if (stream->device == this_thread().device) gpu().running_stream(stream);
    }
    gpu().wait_for_device();
  });
}
cudaError_t cudaDeviceReset() {
  return run(__func__, Call::Blocks, [] { gpu().reset(); });
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found != nullptr ? found : reinterpret_cast<void*>(unsupported);
  if (status != nullptr) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return run(__func__, Call::Uses, [&] {
    *free = *total = kMemoryBytes;
    for (const auto& [memory, allocation] : gpu().allocations)
      *free -= allocation.device == this_thread().device ? allocation.bytes : 0;
  });
}
cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return run(__func__, Call::Allocates,
             [&] { *memory = gpu().allocate(bytes, this_thread().device); });
}
cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return run(__func__, Call::Allocates, [&] { *memory = gpu().allocate(bytes, -1); });
}
cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned /*flags*/) {
  return run(__func__, Call::Allocates,
             [&] { gpu().allocations[static_cast<char*>(memory)] = {bytes, -1, false}; });
}
cudaError_t cudaFree(void* memory) {
  return run(__func__, Call::Releases, [&] { gpu().release(memory); });
}
cudaError_t cudaFreeHost(void* memory) {
  return cudaFree(memory);
}
cudaError_t cudaHostUnregister(void* memory) {
  return cudaFree(memory);
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return run(__func__, Call::Asks, [&] {
    *attributes = {};
    if (const Allocation* found = gpu().allocation_at(address)) {
      attributes->type = found->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
      attributes->device = std::max(found->device, 0);
      attributes->devicePointer = const_cast<void*>(address);
    }
  });
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return run(__func__, Call::Submits, [&] { copy(to, from, bytes, stream); });
}
cudaError_t cudaMemcpyPeerAsync(void* to, int /*device*/, const void* from, int /*peer*/,
                                size_t bytes, cudaStream_t stream) {
  return run(__func__, Call::Submits, [&] { copy(to, from, bytes, stream); });
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/) {
  return run(__func__, Call::Allocates, [&] {
    copy(to, from, bytes, nullptr);
    gpu().wait(gpu().stream(nullptr).end());
  });
}
cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t stream) {
  return run(__func__, Call::Submits, [&] {
    gpu().submit(gpu().stream(stream), [=] { std::memset(memory, byte, bytes); });
  });
}

// Streams. They never wait for the default stream, because torch creates only non-blocking ones.

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  return run(__func__, Call::Uses,
             [&] { *stream = reinterpret_cast<cudaStream_t>(gpu().new_stream()); });
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  return run(__func__, Call::Releases, [&] {
    Stream& stream = gpu().running_stream(handle);
    gpu().wait(stream.end());
    gpu().streams.erase(&stream);
  });
}
cudaError_t cudaStreamGetPriority(cudaStream_t /*stream*/, int* priority) {
  return run(__func__, Call::Asks, [&] { *priority = 0; });
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return run(__func__, Call::Blocks, [&] { gpu().wait(gpu().running_stream(stream).end()); });
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return run(__func__, Call::Blocks, [&] {
    if (!gpu().running_stream(stream).jobs.empty()) throw cudaErrorNotReady;
  });
}
cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  return run(__func__, Call::Submits, [&] {
    Stream& stream = gpu().stream(handle);
    if (gpu().captures.contains(event_of(event).capture)) {
      stream.capture = event_of(event).capture;
    } else {
      gpu().submit(stream, [] {}, mark_of(event));
    }
  });
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return run(__func__, Call::Submits,
             [&] { gpu().submit(gpu().stream(stream), [=] { function(argument); }); });
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return run(__func__, Call::Uses, [&] { *event = reinterpret_cast<cudaEvent_t>(new Event); });
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return run(__func__, Call::Releases, [&] { delete &event_of(event); });
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return run(__func__, Call::Uses, [&] {
    gpu().count(kEvents);
    Stream& stream = gpu().stream(handle);
    event_of(event) = {stream.end(), stream.capture};
  });
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return run(__func__, Call::Blocks, [&] {
    if (!mark_of(event).reached()) throw cudaErrorNotReady;
  });
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return run(__func__, Call::Blocks, [&] { gpu().wait(mark_of(event)); });
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t /*start*/, cudaEvent_t /*end*/) {
  return run(__func__, Call::Blocks, [&] { *milliseconds = 1; });
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return run(__func__, Call::Asks, [&] { std::swap(*mode, this_thread().capture_mode); });
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return run(__func__, Call::Uses, [&] { *status = capture_status(gpu().stream(stream)); });
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edges*/,
#endif
                                     size_t* count) {
  return run(__func__, Call::Uses, [&] {
    const Stream& stream = gpu().stream(handle);
    *status = capture_status(stream);
    if (!stream.capture) return;
    if (id != nullptr) *id = stream.capture->id;
    if (graph != nullptr) *graph = reinterpret_cast<cudaGraph_t>(&stream.capture->graph);
    if (dependencies != nullptr) *dependencies = nullptr;
    if (count != nullptr) *count = 0;
  });
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return run(__func__, Call::Submits, [&] {
    static uint64_t begun = 0;
    const auto capture = std::make_shared<Capture>(++begun, mode, std::this_thread::get_id());
    gpu().running_stream(stream).capture = capture;
    gpu().captures.insert(capture);
  });
}
cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return run(__func__, Call::Uses, [&] {
    const std::shared_ptr<Capture> capture = gpu().stream(handle).capture;
    if (gpu().captures.erase(capture) == 0) throw cudaErrorIllegalState;
    for (Stream* stream : gpu().streams) {
      if (stream->capture == capture) stream->capture = nullptr;
    }
    *graph = nullptr;
    if (capture->invalidated) throw cudaErrorStreamCaptureInvalidated;
    *graph = reinterpret_cast<cudaGraph_t>(new Graph(std::move(capture->graph)));
  });
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, size_t* count) {
  return run(__func__, Call::Asks, [&] { *count = reinterpret_cast<Graph*>(graph)->size(); });
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  return run(__func__, Call::Uses, [&] {
    *runnable = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  });
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(runnable, graph, flags);
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return run(__func__, Call::Releases, [&] { delete reinterpret_cast<Graph*>(graph); });
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(runnable));
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  return run(__func__, Call::Submits, [&] {
    gpu().count(kLaunches);
    for (const Work& work : *reinterpret_cast<Graph*>(runnable))
      gpu().submit(gpu().stream(stream), work);
  });
}

// torch's kernels

cudaError_t cudaLaunchKernel(const void* /*kernel*/, dim3 /*grid*/, dim3 /*block*/,
                             void** /*arguments*/, size_t /*shared*/, cudaStream_t stream) {
  return run(__func__, Call::Submits, [&] { gpu().launch(stream); });
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return cudaLaunchKernel(kernel, {}, {}, arguments, 0, config->stream);
}
cudaError_t __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}
unsigned __cudaPushCallConfiguration(dim3 /*grid*/, dim3 /*block*/, size_t /*shared*/,
                                     cudaStream_t stream) {
  configured_stream = stream;
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* /*grid*/, dim3* /*block*/, size_t* /*shared*/,
                                       cudaStream_t* stream) {
  *stream = configured_stream;
  return cudaSuccess;
}
cudaError_t cudaFuncSetAttribute(const void* /*kernel*/, cudaFuncAttribute /*attribute*/,
                                 int /*value*/) {
  return run(__func__, Call::Uses);
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {};
  attributes->maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock);
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion =
      10 * device_attribute(cudaDevAttrComputeCapabilityMajor);
  return run(__func__, Call::Uses);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* /*kernel*/,
                                                          int /*threads*/, size_t /*shared*/) {
  return run(__func__, Call::Uses, [&] { *blocks = 2; });
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel,
                                                                   int threads, size_t shared,
                                                                   unsigned /*flags*/) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
