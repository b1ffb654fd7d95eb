#include "gpu.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>

namespace simulated_gpu {
namespace {

constexpr size_t kTorchSegmentBytes = 2 << 20;

// What a kernel throws to fail its assertion.
struct DeviceAssert {};

// The tracer also reaches CUDA through torch's ops. It hides those from the profiler, which tells
// them apart from the program's.
bool is_in_tracers_own_op() {
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (torch == nullptr) return false;
  void* is_record_function_enabled = dlsym(torch, "_ZN2at23isRecordFunctionEnabledEv");
  dlclose(torch);
  return !reinterpret_cast<bool (*)()>(is_record_function_enabled)();
}

bool is_called_by_tracer() {
  if (is_in_tracers_own_op()) return true;
  std::array<void*, 16> frames{};
  Dl_info own{};
  Dl_info caller{};
  dladdr(reinterpret_cast<void*>(is_called_by_tracer), &own);
  for (void* frame : std::span(frames).first(backtrace(frames.data(), frames.size()))) {
    if (dladdr(frame, &caller) != 0 && caller.dli_fbase != own.dli_fbase) break;
  }
  return std::strstr(caller.dli_fname, "/libsimple_trace") != nullptr;
}

}  // namespace

bool Mark::reached() const {
  return stream == nullptr || stream->finished >= jobs;
}

ThreadState& this_thread() {
  static thread_local ThreadState state;
  return state;
}

Gpu& Gpu::get() {
  static Gpu& gpu = *new Gpu;
  return gpu;
}

Gpu::Gpu() {
  for (int device = 0; device < kDevices; ++device) {
    default_streams_[device].device = device;
    streams.insert(&default_streams_[device]);
  }
  if (const char* path = std::getenv("SIMULATED_GPU_COUNTS")) {
    const int file = open(path, O_RDWR);
    void* shared = mmap(nullptr, sizeof(counts), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (shared != MAP_FAILED) all_counts_ = static_cast<int64_t*>(shared);
  }
  pthread_atfork(nullptr, nullptr, [] { get().forked_ = true; });
  (void)std::atexit([] {
    Gpu& gpu = get();
    if (gpu.forked_) return;
    const std::lock_guard lock(gpu.mutex_);
    gpu.exiting_ = true;
    gpu.reset();
  });
  std::thread([this] { work(); }).detach();
}

cudaError_t Gpu::enter(const char* name, Call call, const std::function<void()>& body) {
  try {
    // A forked child must not take the lock, which a thread of its parent may have held at the
    // fork.
    std::unique_lock lock(mutex_, std::defer_lock);
    if (!forked_) lock.lock();
    calling_ = name;
    check(call);
    body();
    return cudaSuccess;
  } catch (const cudaError_t error) {
    return error;
  }
}

void Gpu::check(Call call) {
  if (forked_) forbid("in a forked child", cudaErrorInitializationError);
  if (exiting_ && (call == Call::Releases || call == Call::Asks)) throw cudaErrorCudartUnloading;
  if (exiting_) forbid("after the runtime has shut down", cudaErrorCudartUnloading);
  if (call == Call::Asks) return;
  if (tracer_knows_of_failure_ && (call == Call::Submits || call == Call::Allocates) &&
      (program_knows_of_failure_ || is_called_by_tracer())) {
    forbid("after the device's error was reported", cudaErrorAssert);
  }
  fail_if_broken();
  ThreadState& thread = this_thread();
  thread.has_context = has_context[thread.device] = true;
  if ((call != Call::Blocks && call != Call::Allocates) ||
      thread.capture_mode == cudaStreamCaptureModeRelaxed) {
    return;
  }
  for (const auto& capture : captures) {
    const bool own = capture->thread == std::this_thread::get_id();
    if (own ? capture->mode == cudaStreamCaptureModeRelaxed
            : capture->mode != cudaStreamCaptureModeGlobal ||
                  thread.capture_mode != cudaStreamCaptureModeGlobal) {
      continue;
    }
    capture->invalidated = true;
    forbid(own ? "during this thread's capture" : "during another thread's capture",
           cudaErrorStreamCaptureUnsupported);
  }
}

void Gpu::forbid(const std::string& why, cudaError_t error) {
  count(kViolations);
  (void)dprintf(STDERR_FILENO, "simulated GPU: violation: %s %s\n", calling_, why.c_str());
  throw error;
}

void Gpu::count(Count what) {
  ++counts[what];
  if (all_counts_ != nullptr) ++std::atomic_ref(all_counts_[what]);
}

void Gpu::fail_if_broken() {
  if (!broken_) return;
  tracer_knows_of_failure_ = true;  // the tracer also sees the errors that the program gets
  program_knows_of_failure_ |= !is_called_by_tracer();
  throw cudaErrorAssert;
}

Stream& Gpu::stream(void* handle) {
  if (handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread)
    return default_streams_[this_thread().device];
  if (!streams.contains(static_cast<Stream*>(handle)))
    forbid("with a stream that does not exist", cudaErrorInvalidResourceHandle);
  return *static_cast<Stream*>(handle);
}

Stream& Gpu::running_stream(void* handle) {
  Stream& found = stream(handle);
  if (!found.capture) return found;
  found.capture->invalidated = true;
  forbid("on a stream that is capturing", cudaErrorStreamCaptureUnsupported);
}

Stream* Gpu::new_stream() {
  return *streams.insert(new Stream{.device = this_thread().device}).first;
}

void Gpu::submit(Stream& stream, Work work, Mark after) {
  if (!stream.capture) {
    stream.jobs.push_back({Clock::now() + delay, after, std::move(work)});
    if (stream.jobs.size() == 1) changed_.notify_all();
  } else if (stream.capture->invalidated) {
    throw cudaErrorStreamCaptureInvalidated;
  } else {
    stream.capture->graph.push_back(std::move(work));
  }
}

void Gpu::launch(void* handle) {
  Stream& target = stream(handle);
  if (target.device != this_thread().device)
    forbid("on another device's stream", cudaErrorInvalidResourceHandle);
  const bool fails = kernels_until_failure == 1;
  if (kernels_until_failure > 0) --kernels_until_failure;
  submit(target, [fails] {
    if (fails) throw DeviceAssert();
  });
  if (!target.capture) count(kLaunches);
}

void Gpu::wait(Mark mark) {
  count(kWaits);
  if (!mark.reached()) mark.stream->urgent = std::max(mark.stream->urgent, mark.jobs);
  changed_.notify_all();
  changed_.wait(mutex_, [&] { return mark.reached() || broken_; });
  fail_if_broken();
}

void Gpu::wait_for_device() {
  for (Stream* each : std::set(streams)) {
    if (each->device == this_thread().device && !each->jobs.empty()) wait(each->end());
  }
}

Stream* Gpu::next_to_run(Clock::time_point& wake) {
  Stream* next = nullptr;
  for (Stream* each : streams) {
    if (each->jobs.empty()) continue;
    const Stream::Job& job = each->jobs.front();
    const bool urgent = each->finished < each->urgent;
    if (!job.after.reached()) {
      if (!urgent || job.after.stream->urgent >= job.after.jobs) continue;
      job.after.stream->urgent = job.after.jobs;
      wake = Clock::now();
    } else if (!urgent && job.due > Clock::now()) {
      wake = std::min(wake, job.due);
    } else if (next == nullptr || job.due < next->jobs.front().due) {
      next = each;
    }
  }
  return next;
}

void Gpu::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    Clock::time_point wake = Clock::now() + std::chrono::hours(1);
    Stream* next = broken_ || exiting_ ? nullptr : next_to_run(wake);
    if (next == nullptr) {
      changed_.wait_until(lock, wake);
      continue;
    }
    const Work job = std::move(next->jobs.front().work);
    running_job_ = true;
    lock.unlock();
    bool failed = false;
    try {
      job();
    } catch (const DeviceAssert&) {
      failed = true;
    }
    lock.lock();
    running_job_ = false;
    broken_ = failed;
    next->jobs.pop_front();
    next->finished += failed ? 0 : 1;
    changed_.notify_all();
  }
}

void* Gpu::allocate(size_t bytes, int device) {
  count(kAllocations);
  void* memory = out_of_memory && device >= 0
                     ? MAP_FAILED
                     : mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED || bytes > kMemoryBytes) throw cudaErrorMemoryAllocation;
  madvise(memory, bytes + 1, MADV_DONTFORK);
  madvise(memory, bytes + 1, MADV_HUGEPAGE);
  // CUDA does not zero new memory, so fill it with garbage. The exception is torch's own segments,
  // which stay zero because its simulated kernels never write to them.
  if (bytes % kTorchSegmentBytes != 0) std::memset(memory, 0xab, bytes);
  allocations[static_cast<char*>(memory)] = {bytes, device};
  return memory;
}

void Gpu::release(void* memory) {
  if (memory == nullptr) return;
  if (!allocations.contains(static_cast<char*>(memory)))
    forbid("of memory that is not allocated", cudaErrorInvalidValue);
  wait_for_device();
  const Allocation freed = allocations.extract(static_cast<char*>(memory)).mapped();
  if (freed.owned) munmap(memory, freed.bytes + 1);
}

const Allocation* Gpu::allocation_at(const void* address) const {
  auto found = allocations.upper_bound(static_cast<const char*>(address));
  if (found == allocations.begin()) return nullptr;
  --found;
  return address < found->first + found->second.bytes ? &found->second : nullptr;
}

void Gpu::reset() {
  changed_.wait(mutex_, [&] { return !running_job_; });
  for (Stream* each : streams) {
    each->finished += each->jobs.size();
    each->jobs.clear();
  }
  for (const auto& [memory, allocation] : allocations) {
    if (allocation.owned) mprotect(const_cast<char*>(memory), allocation.bytes + 1, PROT_NONE);
  }
}

int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return 8;
    case cudaDevAttrComputeCapabilityMinor: return 0;
    case cudaDevAttrMultiProcessorCount: return 108;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 163 << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 164 << 10;
    case cudaDevAttrL2CacheSize: return 40 << 20;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1'400'000;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCanMapHostMemory: return 1;
    default: return 0;
  }
}

}  // namespace simulated_gpu

// For tests and benchmarks, through ctypes.
extern "C" {
using simulated_gpu::Gpu;

int64_t simulated_gpu_count(int what) {
  return Gpu::get().counts.at(what);
}
bool simulated_gpu_has_context(int device) {
  return Gpu::get().has_context.at(device);
}
// Work that nobody waits for completes this long after it was queued.
void simulated_gpu_set_delay(int microseconds) {
  Gpu::get().delay = std::chrono::microseconds(microseconds);
}
// The nth of the program's kernels from now fails an assertion.
void simulated_gpu_fail_kernel(int nth) {
  Gpu::get().kernels_until_failure = nth;
}
void simulated_gpu_set_out_of_memory(bool out) {
  Gpu::get().out_of_memory = out;
}
}
