#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "stats/cuda/launch.h"
#include "stats/cuda/libraries.h"
#include "stats/passes.h"
#include "stats/result_ring.h"

namespace simple_trace::stats::cuda {

struct KernelRequest {
  StridedView view;  // of device memory
  Wanted wanted;
  Role role;
};

// Launches the kernel on one GPU. That GPU must be the calling thread's current device, and the
// caller must hold a RelaxedCapture. The reader allocates its memory once and never frees it.
class KernelReader {
 public:
  // Throws CudaError, or std::runtime_error if the kernel cannot be compiled for this GPU.
  explicit KernelReader(int device);

  // Queues the reading of one call's tensors on `stream`, which must not be capturing. Requests
  // with Role::Suspect must come last. Throws CudaError.
  std::shared_ptr<PendingRead> read(std::span<const KernelRequest> requests, NativeStream stream,
                                    std::function<bool(Wait)> finish_stream);
  ResultRing& ring() { return *ring_; }

 private:
  static constexpr size_t kScratchAreas = 16;

  // One scratch area. Another stream may take it over once the last pending read that used it has
  // arrived.
  struct Area {
    std::optional<NativeStream> stream;
    std::shared_ptr<PendingRead> last;
    uint64_t claimed_at = 0;
    int users = 0;
    // A launch blocks while its stream's queue is full, so no other lock is held meanwhile.
    std::mutex launching;
    bool zeroed = false;  // under `launching`
  };
  class AreaInUse;

  void* function_in_this_context();
  // Counts the caller among the area's users. Throws CudaError if other streams keep all of them.
  Area& claim_area(NativeStream stream);
  void launch(Launch& parameters, NativeStream stream);

  int device_;
  std::string image_;
  Scratch* scratch_ = nullptr;
  std::optional<ResultRing> ring_;
  std::mutex mutex_;  // for the next two; it is never held while waiting for the device
  std::map<void*, void*> functions_;  // by context
  std::array<Area, kScratchAreas> areas_;
  std::atomic<uint64_t> ops_{0};
};

}  // namespace simple_trace::stats::cuda
