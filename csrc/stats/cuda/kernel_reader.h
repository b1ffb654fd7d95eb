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
    NativeStream stream = nullptr;
    std::shared_ptr<PendingRead> last;
    uint64_t op = 0;
    bool zeroed = false;
  };

  void* function_in_this_context();
  // Returns null if all the areas are in use by other streams.
  Area* area_for(NativeStream stream);
  void launch(Launch& parameters, NativeStream stream);

  int device_;
  std::string image_;
  Scratch* scratch_ = nullptr;
  std::optional<ResultRing> ring_;
  std::mutex mutex_;
  std::map<void*, void*> functions_;  // by context
  std::array<Area, kScratchAreas> areas_;
  uint64_t ops_ = 0;
};

}  // namespace simple_trace::stats::cuda
