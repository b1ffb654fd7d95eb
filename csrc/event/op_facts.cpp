#include "event/op_facts.h"

#include <algorithm>
#include <map>

#include "base/leaked_singleton.h"

namespace simple_trace {
namespace {

constexpr std::string_view kAten = "aten::";
constexpr std::string_view kForeach = "_foreach_";

struct Row {
  Fact fact;
  std::string_view names;
};

// Names are exact, and are in the namespace aten unless they give another. A name also covers the
// op's in-place and foreach forms, so "add" covers add_, _foreach_add and _foreach_add_.
// A * stands for a whole namespace or for the foreach family, to which torch adds in each release.
// clang-format off
constexpr Row kTable[] = {
  {Fact::Aten, "aten::*"},
  {Fact::ProcessGroupOp, "c10d::*"},
  {Fact::SymmetricMemoryOp, "symm_mem::*"},
  {Fact::Bookkeeping, "profiler::*"},

  {Fact::Allocates,
    "empty empty_like empty_strided empty_permuted empty_quantized new_empty new_empty_strided "
    "_empty_affine_quantized _empty_per_channel_affine_quantized resize resize_as _resize_output_ "
    "inductor::_alloc_from_pool"},
  {Fact::BringsData, "lift_fresh"},
  {Fact::MapsFile, "from_file"},
  {Fact::UndeclaredView,
    "_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk view_as expand_as reshape_as "
    "inductor::_reinterpret_tensor _c10d_functional::_wrap_tensor_autograd"},
  {Fact::CopiesIfNeeded, "to contiguous pin_memory"},
  {Fact::Overwrites, 
    "copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ symm_mem::nvshmem_get "
    "symm_mem::nvshmem_get_out symm_mem::nccl_get symm_mem::nccl_get_out"},
  {Fact::ReplacesData, "_has_compatible_shallow_copy_type"},
  {Fact::WritesNothing, "record_stream symm_mem::nvshmem_put symm_mem::nccl_put"},
  {Fact::UpdatesRunningStatistics,
    "native_batch_norm cudnn_batch_norm miopen_batch_norm batch_norm_update_stats "
    "batch_norm_gather_stats_with_counts"},
  {Fact::IgnoresValues,
    "zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full "
    "_new_zeros_with_same_feature_meta record_stream is_pinned is_same_size is_set_to "
    "_has_same_storage_numel _assert_tensor_metadata symm_mem::_rendezvous"},
  {Fact::MakesZeros, "zero_ zeros zeros_like new_zeros"},
  // Being composite proves nothing here, because some composites write through raw pointers.
  {Fact::PassesResultsOn,
    "aten::_foreach_* linear matmul einsum embedding embedding_backward dropout relu conv1d "
    "conv2d conv3d convolution _convolution max_pool2d layer_norm batch_norm "
    "_batch_norm_impl_index group_norm softmax log_softmax scaled_dot_product_attention "
    "cross_entropy_loss nll_loss nll_loss_nd to _to_copy contiguous clone zeros zeros_like "
    "new_zeros zero_ ones ones_like full full_like randn rand select_backward slice_backward"},
  {Fact::ByItem,
    "aten::_foreach_* _fused_adam _fused_adamw _fused_sgd _fused_adagrad "
    "_amp_foreach_non_finite_check_and_unscale"},

  // Packed bits in a floating-point dtype, the state of a generator, and a logsumexp.
  {Fact::OpaqueResult,
    "_cslt_compress _sparse_semi_structured_tile _sparse_semi_structured_apply "
    "_cudnn_init_dropout_state _flash_attention_forward_no_dropout_inplace "
    "_cudnn_attention_forward_no_dropout_inplace"},
  // Attention's logsumexp is +Inf or -Inf in a masked row, and efficient attention pads it with
  // +Inf. Its seeds are unwritten without dropout. CTC's log_alpha is -Inf for a state that cannot
  // be reached. The last bag_size is unwritten with include_last_offset, and so is total_weight
  // without a reduction.
  {Fact::OpaqueAfterFirst,
    "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
    "_scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable "
    "_flash_attention_forward _efficient_attention_forward _cudnn_attention_forward _ctc_loss "
    "_embedding_bag _embedding_bag_forward_only nll_loss2d_forward "
    "_sparse_semi_structured_tile _sparse_semi_structured_apply"},
  // The library's reserve, and the gradient of a bias, which XPU allocates but does not compute.
  {Fact::OpaqueFourth,
    "_cudnn_rnn miopen_rnn cudnn_batch_norm _batch_norm_with_update "
    "_batch_norm_with_update_functional "
    "_scaled_dot_product_fused_attention_overrideable_backward"},
  {Fact::TakesOpaque,
    "_scaled_dot_product_flash_attention_backward _scaled_dot_product_efficient_attention_backward "
    "_scaled_dot_product_cudnn_attention_backward "
    "_scaled_dot_product_fused_attention_overrideable_backward _flash_attention_backward "
    "_efficient_attention_backward _cudnn_attention_backward _ctc_loss_backward "
    "_embedding_bag_backward _embedding_bag_dense_backward nll_loss2d_backward _cudnn_rnn "
    "_cudnn_rnn_backward miopen_rnn miopen_rnn_backward cudnn_batch_norm_backward "
    "batch_norm_backward"},
  {Fact::StopsAtLastOffset,
    "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 _flash_attention_forward "
    "_flash_attention_backward _efficient_attention_forward _efficient_attention_backward "
    "_cudnn_attention_forward _cudnn_attention_backward "
    "_flash_attention_forward_no_dropout_inplace _cudnn_attention_forward_no_dropout_inplace"},

  {Fact::WritesAtIndices, "index_put_ _index_put_impl_"},
  {Fact::WritesSlices, "index_copy_ index_fill_ index_add_ index_reduce_ embedding_renorm_"},
  {Fact::Scatters, "scatter_ scatter_add_ scatter_reduce_"},
  {Fact::WritesFlat, "put_"},
  {Fact::MixesWithOld, "index_add_ index_reduce_ embedding_renorm_ scatter_add_ scatter_reduce_"},
  {Fact::Gathers, "index index_select gather take embedding"},

  {Fact::Copies, "to _to_copy copy _copy_from _copy_from_and_resize"},
  {Fact::CopiesInto, "copy_"},
  {Fact::Casts, "_to_copy"},
  {Fact::Clones, "clone"},
  {Fact::BeginsCpuFallback, "_to_cpu"},
  {Fact::Joins, "cat stack"},
  {Fact::Selects,
    "where masked_fill masked_scatter masked_select index index_select index_fill index_put "
    "_index_put_impl gather take scatter tril triu"},
  {Fact::PicksSome, "index index_select masked_select"},
  {Fact::Masks, "where masked_fill tril triu _masked_softmax"},

  {Fact::GivesNumber, "_local_scalar_dense"},
  {Fact::EndsConversion, "resolve_neg"},
  {Fact::Chooses, "argmax argmin topk sort kthvalue multinomial"},
  {Fact::ChoosesIfItGivesIndices, "max min"},
  {Fact::Asserts, "_assert_async _linalg_check_errors"},
  {Fact::TestsFiniteness, "isnan isinf isfinite isneginf isposinf"},
  {Fact::TestsOnlyForInf, "isinf isneginf isposinf"},
  {Fact::TestsEquality, "eq ne"},
  {Fact::SkipsNan, "nan_to_num nansum nanmean nanmedian nanquantile fmax fmin"},
  {Fact::Syncs,
    "item _local_scalar_dense is_nonzero nonzero equal allclose masked_select _unique2 unique_dim "
    "unique_consecutive"},

  {Fact::StartsBackward, "ones_like"},
  {Fact::ChecksScaledGradients, "_amp_foreach_non_finite_check_and_unscale_"},
  {Fact::UpdatesLossScale, "_amp_update_scale_"},
  {Fact::Detaches, "detach"},
  {Fact::Flat, "round floor ceil trunc fix sign"},
  {Fact::AddsScaled, "add sub"},
  {Fact::Addcmul, "addcmul"},
  {Fact::Lerp, "lerp"},
  {Fact::Subtracts, "sub"},
  // Op::kRandom carries torch's own tag. These names serve the calls that lack it.
  {Fact::Random,
    "rand rand_like randn randn_like randint randint_like random randperm normal "
    "normal_functional log_normal uniform bernoulli binomial multinomial exponential poisson "
    "cauchy geometric _standard_gamma _sample_dirichlet dropout native_dropout _fused_dropout "
    "rrelu_with_noise rrelu_with_noise_functional"},
  {Fact::OnlyTaggedRandom,
    "_scaled_dot_product_efficient_attention_backward "
    "_scaled_dot_product_cudnn_attention_backward _cudnn_attention_backward _fused_sdp_choice "
    "_nested_tensor_softmax_with_shape"},

  {Fact::Softmax, "softmax _softmax special_softmax"},
  {Fact::LogSoftmax, "log_softmax _log_softmax special_log_softmax"},
  {Fact::Sigmoid, "sigmoid special_expit"},
  {Fact::CrossEntropy, "cross_entropy_loss"},
  {Fact::PicksLogProbabilities, "nll_loss nll_loss_nd nll_loss2d"},
  {Fact::TakesBinaryLogits, "binary_cross_entropy_with_logits"},
  {Fact::DistanceLoss, "mse_loss l1_loss smooth_l1_loss huber_loss"},
  {Fact::ExpandsTogether, "broadcast_tensors"},
  {Fact::Elementwise,
    "rsub square absolute subtract multiply divide true_divide negative clip where max min "
    "log_sigmoid softplus leaky_relu eq ne"},
  {Fact::Histogram, "histc histogram bincount"},
  {Fact::Totals, "sum mean nansum nanmean"},
  {Fact::Orders, "lt le gt ge"},
  {Fact::Unsqueezes, "unsqueeze"},
  {Fact::Loss,
    "cross_entropy_loss nll_loss nll_loss_nd nll_loss2d kl_div ctc_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits mse_loss l1_loss smooth_l1_loss huber_loss"},
  {Fact::TakesLogProbabilities, "nll_loss nll_loss_nd nll_loss2d kl_div ctc_loss"},
  {Fact::Shuffles, "randperm"},
  {Fact::TestsMembership, "isin"},

  {Fact::Collective, "c10d::* _c10d_functional::* _c10d_functional_autograd::* symm_mem::*"},
  {Fact::Local,
    "c10d::check_for_nan _c10d_functional::_wrap_tensor_autograd symm_mem::_async_input_mm "
    "symm_mem::memset32_ symm_mem::stream_write_value32_ symm_mem::_rendezvous "
    "symm_mem::nvshmem_put symm_mem::nvshmem_put_with_signal symm_mem::nvshmem_wait_for_signal "
    "symm_mem::nccl_put symm_mem::nccl_put_with_signal symm_mem::nccl_put_signal "
    "symm_mem::nccl_wait_for_signal symm_mem::nccl_wait_signal"},
  {Fact::AwaitsSignals,
    "symm_mem::_async_input_mm symm_mem::nvshmem_wait_for_signal symm_mem::nccl_wait_for_signal "
    "symm_mem::nccl_wait_signal"},
  {Fact::NamesItsGroup,
    "symm_mem::one_shot_all_reduce symm_mem::one_shot_all_reduce_out "
    "symm_mem::one_shot_all_reduce_copy symm_mem::one_shot_all_reduce_copy_out "
    "symm_mem::two_shot_all_reduce_ symm_mem::two_shot_all_reduce_out "
    "symm_mem::multimem_all_reduce_ symm_mem::multimem_one_shot_all_reduce "
    "symm_mem::multimem_one_shot_all_reduce_out symm_mem::multimem_one_shot_reduce_out "
    "symm_mem::multimem_all_gather_out symm_mem::reduce_scatter_out symm_mem::tile_reduce "
    "symm_mem::multi_root_tile_reduce symm_mem::nvshmem_broadcast symm_mem::nvshmem_all_to_all "
    "symm_mem::all_to_all_vdev symm_mem::all_to_all_vdev_2d symm_mem::all_to_all_vdev_2d_offset "
    "symm_mem::nccl_all_to_all_nd symm_mem::nccl_reduce_scatter_offset "
    "symm_mem::_low_contention_all_gather symm_mem::_low_contention_all_gather_ce_multicast "
    "symm_mem::_low_contention_all_gather_ce_multicast_out "
    "symm_mem::_low_contention_reduce_scatter symm_mem::fused_all_gather_matmul "
    "symm_mem::fused_all_gather_scaled_matmul symm_mem::fused_matmul_reduce_scatter "
    "symm_mem::fused_scaled_matmul_reduce_scatter"},
  {Fact::Waits, "_c10d_functional::wait_tensor _c10d_functional::wait_tensors"},
  {Fact::ReadsItsOutput,
    "c10d::allreduce_ c10d::allreduce_coalesced_ c10d::broadcast_ c10d::reduce_"},
  {Fact::Sends, "c10d::send"},
  {Fact::Receives, "c10d::recv_ c10d::recv_any_source_"},
  {Fact::Broadcasts, "c10d::broadcast_ symm_mem::nvshmem_broadcast"},
  {Fact::AllToAll, "c10d::alltoall_ c10d::alltoall_base_"},
  {Fact::UnevenAcrossRanks,
    "c10d::gather_ c10d::gather_into_tensor_ c10d::scatter_ c10d::alltoall_ c10d::alltoall_base_ "
    "c10d::barrier c10d::monitored_barrier_ symm_mem::multi_root_tile_reduce "
    "symm_mem::nccl_reduce_scatter_offset symm_mem::fused_all_gather_matmul "
    "symm_mem::fused_all_gather_scaled_matmul symm_mem::fused_matmul_reduce_scatter "
    "symm_mem::fused_scaled_matmul_reduce_scatter"},

  {Fact::Logarithm, "log log2 log10"},
  {Fact::Log1p, "log1p"},
  {Fact::Sqrt, "sqrt"},
  {Fact::Rsqrt, "rsqrt"},
  {Fact::Reciprocal, "reciprocal"},
  {Fact::Div, "div"},
  {Fact::Addcdiv, "addcdiv"},
  {Fact::Remainder, "remainder fmod"},
  {Fact::Pow, "pow"},
  {Fact::Exp, "exp"},
  {Fact::Mul, "mul"},
  {Fact::Negates, "neg"},
  {Fact::Acosh, "acosh"},
  {Fact::CtcLoss, "ctc_loss _ctc_loss"},
  {Fact::NllLoss, "nll_loss_forward nll_loss2d_forward"},
  {Fact::Variance, "var std var_mean std_mean"},
  {Fact::Averages,
    "mean var std var_mean std_mean mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss "
    "multi_margin_loss multilabel_margin_loss_forward binary_cross_entropy "
    "binary_cross_entropy_with_logits nll_loss_forward nll_loss2d_forward _ctc_loss"},
  {Fact::Adds, "add sub rsub sum mean"},
  {Fact::AddsProducts, "mm bmm addmm baddbmm mv dot"},
  {Fact::NormalisesRows,
    "softmax _softmax _safe_softmax _masked_softmax _sparse_softmax log_softmax _log_softmax "
    "_sparse_log_softmax logsumexp _softmax_backward_data _log_softmax_backward_data "
    "_masked_softmax_backward _sparse_softmax_backward_data _sparse_log_softmax_backward_data "
    "_nested_tensor_softmax_with_shape"},
  {Fact::Attention,
    "_flash_attention_forward _flash_attention_backward _efficient_attention_forward "
    "_efficient_attention_backward _cudnn_attention_forward _cudnn_attention_backward "
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward "
    "_scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_efficient_attention "
    "_scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_cudnn_attention_backward "
    "_scaled_dot_product_fused_attention_overrideable "
    "_scaled_dot_product_fused_attention_overrideable_backward "
    "_scaled_dot_product_attention_math_for_mps scaled_dot_product_attention "
    "_flash_attention_forward_no_dropout_inplace _cudnn_attention_forward_no_dropout_inplace "
    "_native_multi_head_attention"},
  {Fact::NeedsUnitRange, "acos asin atanh erfinv"},
  {Fact::InfiniteAtRangeEnd, "atanh erfinv logit"},
  {Fact::Saturates,
    "softmax _softmax _safe_softmax _masked_softmax _sparse_softmax sigmoid hardsigmoid exp exp2 "
    "expm1 relu leaky_relu _add_relu _prelu_kernel clamp clamp_min clamp_max"},
  {Fact::FillsWithArgument,
    "fill full full_like new_full scalar_tensor masked_fill index_fill where constant_pad_nd "
    "scatter scatter_add scatter_reduce masked_scatter put index_put _index_put_impl "
    "_unsafe_index_put copy _to_copy index_copy to_padded_tensor _jagged_to_padded_dense_forward"},
  {Fact::OverflowsBothWays,
    "add sub rsub mul addcmul addr lerp _add_relu pow exp exp2 expm1 ldexp cosh sinh sum nansum "
    "cumsum prod cumprod mean var var_mean std_mean index_add scatter_add _sparse_sum mm bmm mv "
    "dot vdot addmm addbmm baddbmm addmv _addmm_activation matmul matmul_backward linear "
    "linear_backward mkldnn_linear mkldnn_linear_backward _trilinear _grouped_mm _scaled_mm "
    "_scaled_grouped_mm _weight_int4pack_mm _weight_int8pack_mm _sparse_addmm "
    "_sparse_sparse_matmul sparse_sampled_addmm sspaddmm hspmm linalg_matrix_exp "
    "linalg_householder_product mse_loss mse_loss_backward l1_loss smooth_l1_loss "
    "smooth_l1_loss_backward convolution _convolution convolution_backward "
    "convolution_overrideable convolution_backward_overrideable conv1d conv2d conv3d conv_tbc "
    "_conv_depthwise2d conv_depthwise3d mkldnn_convolution cudnn_convolution "
    "cudnn_convolution_transpose cudnn_convolution_relu cudnn_convolution_add_relu "
    "miopen_convolution miopen_convolution_transpose miopen_depthwise_convolution "
    "_mps_convolution _slow_conv2d_forward _slow_conv2d_backward slow_conv3d_forward "
    "slow_conv_dilated2d slow_conv_dilated3d slow_conv_transpose2d slow_conv_transpose3d "
    "upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward"},
  {Fact::OverflowsToInf,
    "copy _to_copy _copy_from norm native_norm linalg_vector_norm linalg__powsum powsum renorm "
    "embedding_renorm layer_norm native_layer_norm native_layer_norm_backward group_norm "
    "native_group_norm native_group_norm_backward rms_norm _fused_rms_norm "
    "_fused_rms_norm_backward _weight_norm_interface _weight_norm_interface_backward batch_norm "
    "batch_norm_backward native_batch_norm native_batch_norm_backward _native_batch_norm_legit "
    "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training "
    "_batch_norm_with_update _batch_norm_with_update_functional _batch_norm_no_update "
    "cudnn_batch_norm cudnn_batch_norm_backward miopen_batch_norm miopen_batch_norm_backward "
    "batch_norm_stats batch_norm_update_stats batch_norm_elemt batch_norm_gather_stats "
    "batch_norm_gather_stats_with_counts batch_norm_backward_reduce batch_norm_backward_elemt"},
  {Fact::KeepsFinite,
    "neg abs sign floor ceil round trunc sin cos tanh erf sigmoid relu silu gelu mish hardswish "
    "hardsigmoid hardtanh threshold clamp clamp_min clamp_max masked_fill index_fill index_copy "
    "tril triu"},
  {Fact::BoundedByProduct, "add sub mul addcmul lerp leaky_relu"},
  {Fact::BoundedBySum, "addmm baddbmm index_add scatter_add index_put cumsum"},

  {Fact::Layer,
    "linear bilinear matmul mm addmm einsum embedding embedding_bag conv1d conv2d conv3d "
    "conv_transpose1d conv_transpose2d conv_transpose3d lstm gru rnn_tanh rnn_relu lstm_cell "
    "gru_cell rnn_tanh_cell rnn_relu_cell"},
  {Fact::Embedding, "embedding embedding_bag"},
  {Fact::Recurrent, "lstm gru rnn_tanh rnn_relu"},
  {Fact::BatchNorm, "batch_norm"},
  {Fact::HasDropout,
    "dropout feature_dropout alpha_dropout feature_alpha_dropout native_dropout "
    "scaled_dot_product_attention lstm gru rnn_tanh rnn_relu"},
  {Fact::Tanh, "tanh"},
  {Fact::Pools,
    "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d "
    "adaptive_avg_pool2d adaptive_avg_pool3d"},
  {Fact::MultipliesMatrices, "matmul bmm mm"},
  {Fact::Reshapes, "view reshape"},
  {Fact::Convolution,
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution "
    "_convolution _convolution_mode convolution_overrideable _conv_depthwise2d conv_depthwise3d"},
  {Fact::ChannelsFirst, "batch_norm group_norm instance_norm"},
  {Fact::UnitsLast, "linear bilinear addmm matmul embedding layer_norm rms_norm"},
  {Fact::NormalisesUnits, "layer_norm rms_norm"},
  {Fact::Relu, "relu relu6"},
  {Fact::Threshold, "threshold"},
  {Fact::ClampsBelow, "hardtanh clamp clamp_min clip"},
};
constexpr std::string_view kOpaqueArguments[] = {
  "logsumexp", "philox_seed", "philox_offset", "rng_state", "unused", "log_alpha", "bag_size",
  "total_weight", "reserve", "reserveSpace", "dropout_state"};
// clang-format on

using FactsByName = std::map<std::string, std::vector<Fact>, std::less<>>;

const FactsByName& facts_by_name() {
  return leaked_singleton([] {
    FactsByName made;
    for (const auto& [fact, names] : kTable) {
      for (size_t start = 0, end = 0; start < names.size(); start = end + 1) {
        end = std::min(names.find(' ', start), names.size());
        const std::string name(names.substr(start, end - start));
        made[name.find("::") == std::string::npos ? std::string(kAten) + name : name].push_back(
            fact);
      }
    }
    return made;
  });
}

// The names under which the table may list an op.
std::vector<std::string> names_covering(std::string_view name) {
  const std::string_view space = name.substr(0, name.find("::") + 2);
  std::vector<std::string> names{std::string(name), std::string(space) + '*'};
  if (space != kAten) return names;
  std::string_view rest = name.substr(kAten.size());
  const auto add = [&](std::string_view other) {
    names.push_back(std::string(kAten).append(other));
  };
  if (rest.starts_with(kForeach)) {
    add(std::string(kForeach) + '*');
    rest.remove_prefix(kForeach.size());
    add(rest);
  }
  if (rest.ends_with('_')) add(rest.substr(0, rest.size() - 1));
  return names;
}

}  // namespace

Facts Facts::of(std::string_view name) {
  Facts facts;
  for (const std::string& listed : names_covering(name.substr(0, name.find('.')))) {
    const auto found = facts_by_name().find(listed);
    if (found == facts_by_name().end()) continue;
    for (const Fact fact : found->second) facts.bits_.set(static_cast<size_t>(fact));
  }
  return facts;
}

bool Facts::is_opaque_argument(std::string_view name) const {
  return has(Fact::TakesOpaque) && std::ranges::count(kOpaqueArguments, name) > 0;
}

std::vector<std::string> names_with_facts() {
  std::vector<std::string> names;
  names.reserve(facts_by_name().size());
  for (const auto& [name, facts] : facts_by_name()) names.push_back(name);
  return names;
}

std::string_view plain_name(std::string_view name) {
  name = name.substr(0, name.find('.'));
  if (!name.starts_with(kAten)) return name;
  for (const std::string_view start : {kAten, kForeach, std::string_view("_")}) {
    if (name.starts_with(start)) name.remove_prefix(start.size());
  }
  return name.substr(0, name.find_last_not_of('_') + 1);
}

}  // namespace simple_trace
