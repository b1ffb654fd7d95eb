#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

#include "stats/tensor_stats.h"

// The few functions that the tracer needs from the CUDA libraries that torch has loaded. They are
// looked up at run time, so that neither building nor running needs a toolkit. They all return 0
// for success. Each table's get() returns null if one of its functions is missing.
namespace simple_trace::stats::cuda {

using NativeStream = void*;

// These functions exist on ROCm as well as on CUDA.
struct Streams {
  int (*current)(int device, NativeStream* stream);  // gives torch's current stream
  int (*is_capturing)(NativeStream stream, int* status);
  int (*exchange_capture_mode)(int* mode);
  int (*synchronize)(NativeStream stream);
  int (*take_last_error)();
  const char* (*error_text)(int error);

  static const Streams* get();
};

struct Runtime {
  int (*set_device)(int device);
  int (*device_attribute)(int* value, int attribute, int device);
  int (*allocate)(void** memory, size_t bytes);
  int (*allocate_on_host)(void** memory, size_t bytes, unsigned flags);
  int (*free)(void* memory);
  int (*fill)(void* memory, int byte, size_t bytes, NativeStream stream);
  int (*current_context)(void** context);
  int (*load_module)(void** module, const void* image);
  int (*find_function)(void** function, void* module, const char* name);
  int (*launch)(void* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
                unsigned, unsigned shared_bytes, NativeStream stream, void** parameters,
                void** extra);

  static const Runtime* get();
};

struct Nvrtc {
  using Program = void*;

  int (*version)(int* major, int* minor);
  int (*count_architectures)(int* count);
  int (*list_architectures)(int* architectures);
  int (*create)(Program* program, const char* source, const char* name, int headers,
                const char* const* texts, const char* const* names);
  int (*compile)(Program program, int count, const char* const* options);
  int (*destroy)(Program* program);
  struct Output {
    int (*size)(Program program, size_t* size);
    int (*copy)(Program program, char* bytes);
  } log, cubin, ptx;

  static const Nvrtc* get();
};

struct CudaError : std::runtime_error {
  CudaError(Gap why, const std::string& text) : std::runtime_error(text), gap(why) {}

  Gap gap;
};
// Converts a CUDA error to a CudaError, and clears it so that torch does not raise it at the
// program's next op. A sticky error, which leaves the device unusable, cannot be cleared.
CudaError take_failure(int error);

// While this exists, this thread's use of CUDA cannot invalidate a graph capture on another stream.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Streams& streams) : streams_(streams) {
    streams_.exchange_capture_mode(&mode_);
  }
  ~RelaxedCapture() { streams_.exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  const Streams& streams_;
  int mode_ = 2;  // cudaStreamCaptureModeRelaxed
};

}  // namespace simple_trace::stats::cuda
