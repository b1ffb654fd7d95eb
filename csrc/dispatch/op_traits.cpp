#include "dispatch/op_traits.h"

#include <algorithm>
#include <string_view>

#include "trace/event.h"

namespace simple_trace::dispatch {
namespace {

bool is_aten_op(const c10::OperatorHandle& op, std::initializer_list<std::string_view> names) {
  constexpr std::string_view kAten = "aten::";
  const std::string_view name = op.operator_name().name;
  return name.starts_with(kAten) && std::ranges::count(names, name.substr(kAten.size())) > 0;
}

bool is_allocation(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name.starts_with("aten::empty") || name.starts_with("aten::_empty") ||
         name.starts_with("aten::new_empty") || name == "inductor::_alloc_from_pool" ||
         is_aten_op(op, {"resize_", "resize", "resize_as_", "resize_as", "_resize_output_"});
}

bool is_view(const c10::OperatorHandle& op) {
  // These may return their argument, but programs call them for the copy.
  if (is_aten_op(op, {"to", "contiguous", "pin_memory"})) return false;
  const auto& returns = op.schema().returns();
  const c10::AliasInfo* alias = returns.empty() ? nullptr : returns.front().alias_info();
  return (alias != nullptr && !alias->isWrite()) || op.hasTag(at::Tag::inplace_view) ||
         is_aten_op(op, {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk",
                         "view_as", "expand_as", "reshape_as"}) ||
         op.operator_name().name == "inductor::_reinterpret_tensor";
}

// Its tensors get their values only now, so it counts as writing them.
bool is_wait(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return name == "_c10d_functional::wait_tensor" || name == "_c10d_functional::wait_tensors";
}

// Ops that hand values to the program or choose by them, and the one that starts backward().
bool examines(const c10::OperatorHandle& op) {
  const bool gives_indices = is_aten_op(op, {"max", "min"}) && op.schema().returns().size() == 2;
  return gives_indices || is_aten_op(op, {"_local_scalar_dense", "resolve_neg", "argmax", "argmin",
                                          "topk", "sort", "kthvalue", "multinomial", "ones_like"});
}

bool is_collective(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return (name.starts_with("c10d::") || name.starts_with("_c10d_functional")) && !is_wait(op) &&
         name.find("_wrap") == std::string::npos;
}

bool overwrites(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (name.starts_with("c10d::"))
    return name.find("allreduce") == std::string::npos && name != "c10d::broadcast_" &&
           name != "c10d::reduce_";
  return is_wait(op) || std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out) ||
         is_aten_op(op, {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_",
                         "exponential_", "_foreach_copy_", "_foreach_zero_"});
}

}  // namespace

uint16_t traits_of(const c10::OperatorHandle& op) {
  if (is_allocation(op)) return Op::kAllocation;
  if (is_aten_op(op, {"lift_fresh"})) return Op::kView | Op::kBringsData;
  const uint16_t examining = examines(op) ? Op::kExamines : 0;
  if (is_view(op) && !is_wait(op)) return Op::kView | examining;
  return (is_collective(op) ? Op::kCollective : 0) | (overwrites(op) ? Op::kOverwrites : 0) |
         examining;
}

bool writes_to(const c10::OperatorHandle& op, const c10::Argument& argument) {
  if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) {
    return !is_aten_op(op, {"record_stream"});
  }
  // These write without declaring it. A c10d op fills its first argument, send aside.
  const std::string& name = op.operator_name().name;
  if (name.starts_with("c10d::") || is_wait(op)) {
    return name != "c10d::send" && &argument == op.schema().arguments().data();
  }
  return argument.name().starts_with("running_") &&
         is_aten_op(op, {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm",
                         "batch_norm_update_stats", "batch_norm_gather_stats_with_counts"});
}

bool ignores_values(const c10::OperatorHandle& op) {
  // clang-format off
  return is_allocation(op) || is_aten_op(op, {
      "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like",
      "new_zeros", "new_ones", "new_full", "_new_zeros_with_same_feature_meta", "record_stream",
      "is_pinned", "is_same_size", "is_set_to", "_has_same_storage_numel",
      "_assert_tensor_metadata"});
  // clang-format on
}

bool makes_zeros(const c10::OperatorHandle& op) {
  return is_aten_op(op, {"zero_", "zeros", "zeros_like", "new_zeros", "_foreach_zero_"});
}

// A list, since being composite proves nothing: some such kernels write through raw pointers.
bool passes_results_on(const c10::OperatorHandle& op) {
  // clang-format off
  return op.operator_name().name.starts_with("aten::_foreach_") || is_aten_op(op, {
      "linear", "matmul", "einsum", "embedding", "embedding_backward", "dropout", "relu", "relu_",
      "conv1d", "conv2d", "conv3d", "convolution", "_convolution", "max_pool2d", "layer_norm",
      "batch_norm", "_batch_norm_impl_index", "group_norm", "softmax", "log_softmax",
      "scaled_dot_product_attention", "cross_entropy_loss", "nll_loss", "nll_loss_nd",
      "to", "_to_copy", "contiguous", "clone", "zeros", "zeros_like", "new_zeros", "zero_", "ones",
      "ones_like", "full", "full_like", "randn", "rand", "select_backward", "slice_backward"});
  // clang-format on
}

}  // namespace simple_trace::dispatch
