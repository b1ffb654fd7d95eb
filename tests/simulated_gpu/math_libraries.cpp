// Stand-ins for cuBLAS and cuDNN, in which each computation is one launch that does nothing. The
// functions are declared without their headers, and with only the leading parameters that are used.

#include <cstring>

#include "gpu.h"

using namespace simulated_gpu;

namespace {

constexpr int kCublasExecutionFailed = 13;
constexpr int kCudnnExecutionFailed = 5000;

struct Handle {
  void* stream = nullptr;
};

int launch(const char* name, void* stream, int failure) {
  Gpu& gpu = Gpu::get();
  return gpu.enter(name, Call::Submits, [&] { gpu.launch(stream); }) == cudaSuccess ? 0 : failure;
}

int create(Handle** handle) {
  *handle = new Handle;
  return 0;
}

int set_stream(Handle* handle, void* stream) {
  handle->stream = stream;
  return 0;
}

int no_workspace(size_t* bytes) {
  *bytes = 0;
  return 0;
}

// A result that is all zeros means the first algorithm, with success and no need for a workspace.
int first_algorithm(int* count, void* algorithms) {
  constexpr size_t kPerformanceBytes = 48;
  std::memset(algorithms, 0, kPerformanceBytes);
  *count = 1;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, bugprone-macro-parentheses)
#define SUCCEEDS(name) \
  int name() {         \
    return 0;          \
  }
#define LAUNCHES(name, failure)                    \
  int name(Handle* handle) {                       \
    return launch(#name, handle->stream, failure); \
  }
#define CONVOLUTION(direction)                                                                  \
  LAUNCHES(cudnnConvolution##direction, kCudnnExecutionFailed)                                  \
  int cudnnGetConvolution##direction##Algorithm_v7(P, P, P, P, P, int, int* count, P results) { \
    return first_algorithm(count, results);                                                     \
  }                                                                                             \
  int cudnnGetConvolution##direction##WorkspaceSize(P, P, P, P, P, int, size_t* bytes) {        \
    return no_workspace(bytes);                                                                 \
  }

extern "C" {
using P = void*;

int cublasCreate_v2(Handle** handle) {
  return create(handle);
}
int cublasLtCreate(Handle** handle) {
  return create(handle);
}
int cublasSetStream_v2(Handle* handle, P stream) {
  return set_stream(handle, stream);
}
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasGetPointerMode_v2)
LAUNCHES(cublasSgemm_v2, kCublasExecutionFailed)
LAUNCHES(cublasDgemm_v2, kCublasExecutionFailed)
LAUNCHES(cublasSgemmEx, kCublasExecutionFailed)
LAUNCHES(cublasGemmEx, kCublasExecutionFailed)
LAUNCHES(cublasSgemmStridedBatched, kCublasExecutionFailed)
LAUNCHES(cublasDgemmStridedBatched, kCublasExecutionFailed)
LAUNCHES(cublasGemmStridedBatchedEx, kCublasExecutionFailed)
LAUNCHES(cublasSgemv_v2, kCublasExecutionFailed)
LAUNCHES(cublasDgemv_v2, kCublasExecutionFailed)
LAUNCHES(cublasSdot_v2, kCublasExecutionFailed)
LAUNCHES(cublasDdot_v2, kCublasExecutionFailed)
LAUNCHES(cublasDotEx, kCublasExecutionFailed)
int cublasLtMatmulAlgoGetHeuristic(P, P, P, P, P, P, P, int, P, int* count) {
  *count = 1;
  return 0;
}
int cublasLtMatmul(P, P, P, P, P, P, P, P, P, P, P, P, P, P, size_t, P stream) {
  return launch(__func__, stream, kCublasExecutionFailed);
}

int cudnnCreate(Handle** handle) {
  return create(handle);
}
int cudnnSetStream(Handle* handle, P stream) {
  return set_stream(handle, stream);
}
CONVOLUTION(Forward)
CONVOLUTION(BackwardData)
CONVOLUTION(BackwardFilter)
LAUNCHES(cudnnBatchNormalizationForwardInference, kCudnnExecutionFailed)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx, kCudnnExecutionFailed)
LAUNCHES(cudnnBatchNormalizationBackwardEx, kCudnnExecutionFailed)
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(P, int, int, P, P, P, P, P,
                                                             size_t* bytes) {
  return no_workspace(bytes);
}
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(P, int, int, P, P, P, P, P, P, P,
                                                      size_t* bytes) {
  return no_workspace(bytes);
}
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(P, int, int, P, P, size_t* bytes) {
  return no_workspace(bytes);
}
}
// NOLINTEND(readability-identifier-naming, bugprone-macro-parentheses)
