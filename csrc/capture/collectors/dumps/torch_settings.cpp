#include "capture/collectors/dumps/torch_settings.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include <limits>

namespace simple_trace::capture {
namespace {

// It is a mode of the processor, for which torch has a setter only.
bool flushes_denormals() {
  const volatile float smallest = std::numeric_limits<float>::min();
  const volatile float half = smallest / 2;
  return half == 0;
}

std::vector<c10::IValue> arguments_for(at::CuBLASReductionOption option) {
  using enum at::CuBLASReductionOption;
  return {option == AllowReducedPrecisionWithSplitK,
          option != DisallowReducedPrecisionDisallowSplitK};
}

}  // namespace

std::vector<TorchSetting> current_torch_settings() {
  const at::Context& now = at::globalContext();
  std::vector<TorchSetting> settings{
      {"set_flush_denormal", {flushes_denormals()}},
      {"set_num_threads", {at::get_num_threads()}},
      {"_set_deterministic_fill_uninitialized_memory",
       {now.deterministicFillUninitializedMemory()}},
      {"_set_mkldnn_enabled", {now.userEnabledMkldnn()}},
      {"_set_nnpack_enabled", {now.userEnabledNNPACK()}},
      {"_set_cudnn_enabled", {now.userEnabledCuDNN()}},
      {"_set_cudnn_benchmark", {now.benchmarkCuDNN()}},
      {"_set_cudnn_deterministic", {now.deterministicCuDNN()}},
      {"_set_sdp_use_flash", {now.userEnabledFlashSDP()}},
      {"_set_sdp_use_mem_efficient", {now.userEnabledMemEfficientSDP()}},
      {"_set_sdp_use_cudnn", {now.userEnabledCuDNNSDP()}},
      {"_set_sdp_use_math", {now.userEnabledMathSDP()}},
      {"_set_math_sdp_allow_fp16_bf16_reduction", {now.allowFP16BF16ReductionMathSDP()}},
      {"_set_cublas_allow_fp16_accumulation", {now.allowFP16AccumulationCuBLAS()}},
      {"_set_cublas_allow_fp16_reduced_precision_reduction",
       arguments_for(now.allowFP16ReductionCuBLAS())},
      {"_set_cublas_allow_bf16_reduced_precision_reduction",
       arguments_for(now.allowBF16ReductionCuBLAS())}};
  for (const std::string backend : {"cuda", "mkldnn"}) {
    for (const std::string op : {"matmul", "conv", "rnn"}) {
      const auto precision = now.float32Precision(at::str2backend(backend), at::str2op(op));
      settings.push_back(
          {"_set_fp32_precision_setter", {backend, op, at::precision2str(precision)}});
    }
  }
  return settings;
}

}  // namespace simple_trace::capture
