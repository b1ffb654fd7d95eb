#include "capture/collectors/dumps/open_call.h"

#include <ATen/Context.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "capture/collectors/stats/accelerator.h"
#include "capture/collectors/stats/own_ops.h"
#include "capture/describe/tensor_memory.h"

// Its header would include all of ATen.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
}

namespace simple_trace::capture {
namespace {

constexpr size_t kMostTrivialBytes = 16 << 10;
constexpr size_t kMostRiskyBytes = 128 << 20;
// Each takes a launch of its own.
constexpr size_t kMostTargetsOnDevice = 8;

}  // namespace

void OpenCall::begin(const RunningCall& running, c10::ArrayRef<c10::IValue> arguments,
                     std::span<const DescribedTensor> tensors) {
  running_ = &running;
  arguments_.assign(arguments.begin(), arguments.end());
  const Op& op = *running.call.op;
  if (op.is(Op::kRandom)) take_random_state();
  // A dump of a collective is to show what it received, so its old values are not copied.
  if (running.written.empty() || running.inside_kernel || op.is(Op::kView | Op::kAllocation) ||
      op.has(Fact::Collective))
    return;
  find_targets(tensors);
  if (!op.is(Op::kDelegates)) choose_targets();
}

void OpenCall::end() {
  arguments_.clear();
  targets_.clear();
  wanted_bytes_ = 0;
  forecast = DumpStore::Forecast::Unknown;
  random_state_.reset();
}

bool OpenCall::is_compiled() const {
  for (const RunningCall* call = running_; call != nullptr; call = call->parent) {
    if (call->call.op->is(Op::kCompiled)) return true;
  }
  return false;
}

bool OpenCall::may_leave_memory_on_device() const {
  const std::optional<c10::Device>& device = running_->accelerator;
  return !device || !device->is_cuda() || !is_compiled() || current_stream(*device).id() == 0;
}

void OpenCall::find_targets(std::span<const DescribedTensor> tensors) {
  const bool overwrites = running_->call.op->is(Op::kOverwrites);
  for (const auto& [tensor, position] : tensors) {
    const TensorInfo& info = running_->call.arguments[position].tensor;
    if (info.storage == 0 || tensor->is_meta()) continue;
    const c10::Storage& storage = tensor->unsafeGetTensorImpl()->unsafe_storage();
    targets_.push_back({&storage, storage.unsafeGetStorageImpl(), ByteRange::of(*tensor),
                        info.written, !(info.written && overwrites),
                        tensor->is_floating_point() || tensor->is_complex()});
  }
  std::ranges::sort(targets_, {}, &Target::address);
  size_t distinct = 0;
  for (const Target& next : targets_) {
    if (distinct == 0 || targets_[distinct - 1].address != next.address) {
      targets_[distinct++] = next;
      continue;
    }
    Target& same = targets_[distinct - 1];
    same.range.add(next.range);
    same.is_written |= next.is_written;
    same.is_read |= next.is_read;
  }
  targets_.resize(distinct);
  std::erase_if(targets_, [](const Target& target) { return !target.is_written; });
}

void OpenCall::choose_targets() {
  const Op& op = *running_->call.op;
  // On a device it is not worth a launch for an op that can hardly make a NaN.
  const bool spares_device = op.has(Fact::KeepsFinite) && !op.has(Fact::FillsWithArgument);
  size_t on_device = 0;
  for (Target& target : targets_) {
    const bool is_on_host = target.storage->device_type() == c10::kCPU;
    target.is_wanted = target.is_read &&
                       (is_on_host ? target.is_floating || target.range.size() <= kMostTrivialBytes
                                   : target.is_floating && !spares_device);
    wanted_bytes_ += target.is_wanted ? target.range.size() : 0;
    on_device += target.is_wanted && !is_on_host ? 1 : 0;
  }
  if (on_device > kMostTargetsOnDevice || !may_leave_memory_on_device()) wanted_bytes_ = 0;
}

bool OpenCall::wants_forecast() const {
  return wanted_bytes_ > kMostTrivialBytes && wanted_bytes_ <= kMostRiskyBytes;
}

void OpenCall::copy_targets() {
  using enum DumpStore::Forecast;
  const size_t most = forecast == Unknown       ? kMostRoutineBytes
                      : forecast == StaysFinite ? 0
                                                : kMostRiskyBytes;
  if (wanted_bytes_ == 0 || wanted_bytes_ > most) return;
  if (!buffer_) buffer_ = std::make_unique_for_overwrite<char[]>(kMostRoutineBytes);
  size_t used = 0;
  try {
    for (Target& target : targets_) {
      if (!target.is_wanted) continue;
      if (target.storage->device_type() == c10::kCPU && wanted_bytes_ <= kMostRoutineBytes) {
        copy_host_bytes(*target.storage, target.range, buffer_.get() + used);
        target.in_buffer = std::exchange(used, used + target.range.size());
      } else {
        target.copy = copy_bytes(*target.storage, target.range, CopyTo::SameDevice);
      }
    }
  } catch (const std::exception&) {
    return;  // a dump will say that they are missing
  }
}

void OpenCall::take_random_state() {
  const auto given = std::ranges::find_if(arguments_, &c10::IValue::isGenerator);
  const c10::Device device = given != arguments_.end() ? given->toGenerator().device()
                                                       : running_->accelerator.value_or(c10::kCPU);
  const auto take = [&] {
    at::Generator generator = given != arguments_.end()
                                  ? given->toGenerator()
                                  : at::globalContext().defaultGenerator(device);
    const std::lock_guard lock(generator.mutex());
    random_state_ = generator.get_state();
    random_device_ = device;
  };
  try {
    if (device.is_cpu()) return take();
    if (const DeviceAccess access(device); access.obstacle() == stats::Gap::None) {
      const OwnOps own_ops;
      take();
    }
  } catch (const c10::Error&) {
    return;  // the backend has no generator
  }
}

TensorSnapshot OpenCall::arguments(bool has_run) const {
  TensorSnapshot snapshot;
  const std::vector<Schema::Argument>& declared = running_->serving.schema->arguments;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const Symbol name = declared[i].name;
    // A fused kernel lists a buffer twice if it both reads and writes it.
    if (!name.empty() && i > 0 && name == declared[i - 1].name) continue;
    const std::string key =
        name.empty() ? "argument" + std::to_string(i) : std::string(name.text());
    const bool is_dtype =
        declared[i].type == c10::TypeKind::ScalarTypeType && arguments_[i].isInt();
    snapshot.add(key, is_dtype ? TensorSnapshot::Node::of(arguments_[i].toScalarType())
                               : snapshot.node_of(arguments_[i], key));
  }
  for (const Target& target : has_run ? std::span(targets_) : std::span<const Target>()) {
    if (TensorSnapshot::Piece* piece = snapshot.piece_of(target.address)) restore(target, *piece);
  }
  return snapshot;
}

void OpenCall::restore(const Target& target, TensorSnapshot::Piece& piece) const {
  if (!target.is_read) {
    piece.borrowed = nullptr;
  } else if ((target.copy || target.in_buffer) && target.range.covers(piece.range)) {
    std::tie(piece.range, piece.borrowed, piece.copy) =
        std::tuple(target.range, nullptr, target.copy);
    if (!target.in_buffer) return;
    Copy copy{target.range.size(), std::make_unique_for_overwrite<char[]>(target.range.size())};
    std::memcpy(copy.on_host.get(), buffer_.get() + *target.in_buffer, copy.size);
    piece.copy = std::make_shared<Copy>(std::move(copy));
  } else if (forecast == DumpStore::Forecast::StaysFinite && !running_->call.raised) {
    // Something outside the dispatcher has changed an input, so what is there now shows the most.
    piece.is_from_after = true;
  } else if (!running_->call.raised) {  // nearly all errors come before the first write
    piece.lose(
        c10::str("the op overwrote it, and ", wanted_bytes_ > kMostRoutineBytes
                                                  ? "it was too large to be copied beforehand"
                                                  : "it had not been copied beforehand"));
  }
}

OpContext OpenCall::op_context() const {
  using Key = c10::DispatchKey;
  const c10::DispatchKeySet keys = running_->serving.keys;
  const at::Context& context = at::globalContext();
  const c10::DeviceType type = running_->accelerator.value_or(c10::kCPU).type();
  const bool autocasts =
      keys.has_any(c10::getAutocastRelatedKeySetFromBackend(keys.highestBackendKey()));
  const c10::DispatchKeySet transforms(
      {Key::FuncTorchDynamicLayerFrontMode, Key::Functionalize, Key::Python});
  // An op that is called from below autograd is not checked by it.
  return {.grad = c10::GradMode::is_enabled() && keys.has_any(c10::autograd_dispatch_keyset),
          .inference = c10::InferenceMode::is_enabled(),
          .deterministic =
              context.deterministicAlgorithms() && !context.deterministicAlgorithmsWarnOnly(),
          .is_transformed = running_->call.op->is(Op::kDelegates) && keys.has_any(transforms),
          .default_dtype = c10::get_default_dtype_as_scalartype(),
          .device_type = type,
          .autocast_dtype =
              autocasts ? std::optional(at::autocast::get_autocast_dtype(type)) : std::nullopt,
          .random_device = random_device_,
          .random_state = random_state_,
          .settings = current_torch_settings()};
}

}  // namespace simple_trace::capture
