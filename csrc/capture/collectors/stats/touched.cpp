#include "capture/collectors/stats/touched.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/scalar_tensor.h>

#include "capture/collectors/stats/own_ops.h"
#include "capture/describe/tensor_memory.h"

namespace simple_trace::capture {
namespace {

using IndexList = c10::List<std::optional<at::Tensor>>;

constexpr int64_t kLargeToWrite = 1 << 16;
// Data that is read whole gets better reports, so it must be larger to be left unread.
constexpr int64_t kLargeToGather = 1 << 20;
constexpr int64_t kLargeToWrap = 1 << 22;
// An op that touches more than one element in this many has them all read.
constexpr int64_t kLargestShare = 8;

struct Selection {
  int64_t elements;
  std::function<at::Tensor()> pick;
};

// A mask becomes the indices at which it is set.
std::optional<Selection> at_indices(const at::Tensor& tensor, const IndexList& given) {
  IndexList indices;
  for (const std::optional<at::Tensor> index : given) {
    if (!index || !index->defined()) {
      indices.push_back(std::nullopt);
    } else if (index->itemsize() > 1) {
      indices.push_back(index);
    } else if (tensor.is_cpu() && index->dim() > 0 &&
               index->numel() <= tensor.numel() / kLargestShare) {
      for (const at::Tensor& positions : index->nonzero().unbind(1)) indices.push_back(positions);
    } else {
      return std::nullopt;
    }
  }
  int64_t elements = tensor.numel();
  std::vector<int64_t> shape;
  for (int64_t d = 0; const std::optional<at::Tensor> index : indices) {
    if (index) {
      elements /= tensor.size(d);
      shape = at::infer_size(shape, index->sizes());
    }
    ++d;
  }
  return Selection{elements * c10::multiply_integers(shape),
                   [=] { return at::_ops::index_Tensor::call(tensor, indices); }};
}

std::optional<Selection> written_elements(const Op& op, const at::Tensor& tensor,
                                          const NamedArguments& arguments) {
  const c10::IValue given = arguments[{"index", "indices"}];
  if (op.has(Fact::WritesAtIndices)) return at_indices(tensor, given.toOptionalTensorList());
  IndexList indices;
  if (op.has(Fact::AddsScaled)) {
    for (const at::Tensor& positions : arguments.values[1].toTensor()._indices().unbind(0))
      indices.push_back(positions);
    return at_indices(tensor, indices);
  }
  const at::Tensor& index = given.toTensor();
  if (op.has(Fact::WritesFlat)) return Selection{index.numel(), [=] { return tensor.take(index); }};
  const c10::IValue named = arguments[{"dim"}];
  const int64_t dim = named.isNone() ? 0 : at::maybe_wrap_dim(named.toInt(), tensor.dim());
  if (op.has(Fact::Scatters))
    return Selection{index.numel(), [=] { return tensor.gather(dim, index); }};
  indices.resize(dim);
  indices.push_back(index);
  return at_indices(tensor, indices);
}

// Picking elements on an accelerator would take memory from the program's allocator. So there the
// values that the op was given stand for them, if it writes just those.
std::function<at::Tensor()> given_values(const Op& op, const at::Tensor& tensor,
                                         const NamedArguments& arguments, int64_t elements) {
  const c10::IValue given = arguments[{"values", "source", "src", "value"}];
  if (elements == 0) return nullptr;
  if (given.isScalar())
    return [given, dtype = tensor.scalar_type()] {
      return at::scalar_tensor(given.toScalar(), dtype);
    };
  const at::Tensor& values = given.toTensor();
  if (values.dtype() != tensor.dtype() || !is_plain(values) ||
      (op.has(Fact::Scatters) && values.numel() != elements))
    return nullptr;
  return [values] { return values; };
}

bool adds_sparse(const Op& op, c10::ArrayRef<c10::IValue> arguments) {
  return op.has(Fact::AddsScaled) && arguments[1].isTensor() && arguments[1].toTensor().is_sparse();
}

void plan_write(RunningCall& running, const at::Tensor& tensor, const NamedArguments& arguments) {
  const Op& op = *running.call.op;
  const bool mixes = op.has(Fact::MixesWithOld, Fact::AddsScaled) ||
                     arguments[{"accumulate"}].isSameIdentity(true) ||
                     !arguments[{"reduce"}].isNone();
  if (mixes && !tensor.is_cpu()) return;
  std::optional<Selection> written = written_elements(op, tensor, arguments);
  if (!written || written->elements > tensor.numel() / kLargestShare) return;
  auto pick =
      tensor.is_cpu() ? written->pick : given_values(op, tensor, arguments, written->elements);
  if (pick) running.touch = {mixes ? Touch::Updates : Touch::Overwrites, std::move(pick)};
}

// The rules for training need the statistics of gradients and of stepped weights.
bool is_work_of_training(const RunningCall& running) {
  const Phase phase = running.call.where.phase;
  return running.sink->session().needs.details.training &&
         (phase == Phase::Backward || phase == Phase::Optimizer);
}

bool is_inside_small_write(const RunningCall& running) {
  const RunningCall* kernel = &running;
  while (kernel->inside_kernel) kernel = kernel->parent;
  return kernel != &running && kernel->touch.pick;
}

}  // namespace

void plan_touch(RunningCall& running, c10::ArrayRef<c10::IValue> arguments) {
  const Op& op = *running.call.op;
  const bool writes =
      !running.written.empty() && running.written.front().first == 0 &&
      (op.has(Fact::WritesAtIndices, Fact::WritesSlices, Fact::Scatters, Fact::WritesFlat) ||
       adds_sparse(op, arguments));
  if (!writes && !op.has(Fact::Gathers)) [[likely]]
    return;
  if (running.sink->session().needs.whole_stats || !op.is(Op::kTorchKernel) ||
      running.inside_kernel || running.call.arguments[0].kind != Value::Kind::Tensor)
    return;
  const at::Tensor& tensor = arguments[0].toTensor();
  if (!is_plain(tensor) || tensor.is_meta() ||
      tensor.numel() < (writes ? kLargeToWrite : kLargeToGather) || is_work_of_training(running)) {
    return;
  }
  if (!writes) {
    if (tensor.is_cpu() && !running.call.arguments[0].tensor.is_parameter())
      running.touch.kind = Touch::Gathers;
    return;
  }
  try {
    const OwnOps own_ops;
    plan_write(running, tensor, {*running.serving.schema, arguments});
  } catch (const c10::Error&) {
    running.touch = {};  // the op is about to reject its arguments
  }
}

at::Tensor touched_values(const Touch& touch) {
  try {
    const OwnOps own_ops;
    return touch.pick();
  } catch (const c10::Error&) {
    return {};
  }
}

bool stays_unread(const RunningCall& running, const at::Tensor& result, const TensorInfo& info) {
  const Op& op = *running.call.op;
  if (info.storage == 0 || result.numel() < kLargeToWrite ||
      running.sink->session().needs.whole_stats)
    return false;
  if (op.is(Op::kBringsData) || op.has(Fact::MapsFile))
    return result.numel() >= kLargeToWrap && result.is_cpu() && !is_torchs_memory(result);
  if (!op.is(Op::kView | Op::kDelegates) && !is_inside_small_write(running)) return false;
  return std::ranges::any_of(running.call.arguments, [&](const Value& argument) {
    return argument.kind == Value::Kind::Tensor && argument.tensor.storage == info.storage;
  });
}

}  // namespace simple_trace::capture
