#include "capture/collectors/stats/tensor_reader.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cmath>

#include "base/process.h"
#include "capture/collectors/stats/accelerator.h"
#include "capture/collectors/stats/own_ops.h"
#include "capture/describe/describer.h"
#include "capture/describe/tensor_memory.h"
#include "event/gaps.h"
#include "session/thread_state.h"
#include "stats/hash.h"
#include "stats/measure.h"

namespace simple_trace::capture {
namespace {

using stats::Gap;
using stats::Role;

// This keeps the totals of one group small enough for the device's result ring.
constexpr size_t kMaxTensorsInGroup = 1024;
constexpr int64_t kFewestTasksWorthSharing = 2;

// at::parallel_for is inline OpenMP code, which would tie this library to torch's compiler.
// TensorIterator's loop is compiled into torch, so we run that over a dummy byte for each task.
void run_on_torch_threads(int64_t count, const std::function<void(int64_t)>& task) {
  const bool is_worth_sharing = count >= kFewestTasksWorthSharing && process::forks == 0;
  ThreadState* thread = is_worth_sharing ? ThreadState::current() : nullptr;
  if (thread == nullptr) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  thread->used_thread_pool = true;
  std::vector<char> tasks(count);
  const at::Tensor bytes = at::from_blob(tasks.data(), {count}, at::kByte);
  at::TensorIteratorConfig().add_const_input(bytes).build().for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t length, int64_t /*rows*/) {
        for (int64_t i = 0; i < length; ++i) task(data[0] - tasks.data() + i);
      },
      /*grain_size=*/1);
}

bool is_wrapper(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  return tensor.key_set().has_any(
      c10::DispatchKeySet({Python, Functionalize, FuncTorchGradWrapper, FuncTorchBatched,
                           BatchedNestedTensor, Batched, ZeroTensor, Fake}));
}

// A FaultGuard cannot protect torch's kernels, so call this before them. Throws stats::MemoryGone.
void check_is_mapped(const at::Tensor& tensor) {
  if (is_torchs_memory(tensor)) return;
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  const std::array<int64_t, 1> bytes{static_cast<int64_t>(storage.nbytes())};
  constexpr std::array<int64_t, 1> kStride{1};
  stats::measure({.data = storage.data(),
                  .scalar = stats::Scalar::UInt8,
                  .sizes = bytes,
                  .strides = kStride,
                  .may_be_gone = true},
                 {.summary = true});
}

// A plain tensor with the same values, or an undefined one.
at::Tensor plain_equivalent(const at::Tensor& tensor) {
  const OwnOps own_ops;
  try {
    if (tensor.is_mkldnn()) return tensor.to_dense();
    if (tensor.is_quantized() && tensor.is_cpu() && is_readable(tensor)) {
      check_is_mapped(tensor);
      return tensor.dequantize();
    }
    // Only then does the buffer hold each value once, and nothing else.
    if (tensor.is_nested() && tensor.is_contiguous()) {
      at::Tensor buffer = at::native::get_nested_tensor_impl(tensor)->get_buffer();
      if (buffer.numel() == tensor.numel()) return buffer;
    }
  } catch (const c10::Error&) {
    return {};  // torch has no conversion for some dtypes, nor for a tensor still being built
  }
  return {};
}

bool can_be_read(const at::Tensor& tensor) {
  return tensor.defined() && is_plain(tensor) && is_readable(tensor);
}

stats::Wanted possible_for(const at::Tensor& tensor, stats::Wanted wanted) {
  return number_format(tensor.scalar_type()).opaque ? stats::Wanted{.hash = wanted.hash} : wanted;
}

stats::TensorStats stats_from(std::span<const stats::Totals> parts, int64_t implicit_zeros,
                              stats::Wanted wanted, Role role) {
  stats::Totals totals = parts.front();
  totals.add_zeros(implicit_zeros);
  for (const stats::Totals& positions : parts.subspan(1))
    totals.hash = mix(totals.hash) + positions.hash;
  stats::TensorStats stats = totals.stats(wanted);
  if (role == Role::Unwritten) std::swap(stats.summary, stats.unwritten);
  return stats;
}

stats::TensorStats missing(Symbol device, Gap gap, Role role) {
  const bool owed =
      role == Role::Result || role == Role::Input || (role == Role::View && gap != Gap::Captured);
  if (!owed) return {};
  report_gap(device, gap);
  return {.gap = gap};
}

// It holds nothing of the device's, so it may be dropped in a forked child or at exit.
struct LateReading final : PendingStats {
  QueuedRead sent;
  size_t first_part;
  size_t parts;
  int64_t implicit_zeros;
  stats::Wanted wanted;
  Role role;
  Symbol device;
  uint32_t forks = process::forks;  // a child does not even have the result ring's memory

  [[nodiscard]] bool ready() const override {
    return forks != process::forks || sent.ring == nullptr || sent.ring->ready(*sent.pending);
  }

  void wait(stats::Wait how) const override {
    if (!ready()) sent.ring->wait(*sent.pending, how);
  }

  [[nodiscard]] stats::TensorStats get() const override {
    if (forks != process::forks) return {.gap = Gap::Forked};
    const Gap gap = sent.ring != nullptr ? sent.ring->gap_of(*sent.pending) : Gap::None;
    if (gap != Gap::None) return missing(device, gap, role);
    const auto totals = std::span(sent.pending->totals).subspan(first_part, parts);
    // If an input was only checked for NaN and has none, its earlier statistics are better.
    const bool only_checked = std::isnan(totals[0].squares) && totals[0].all_finite();
    if (role == Role::Suspect && (!sent.pending->has_bad_result || only_checked)) return {};
    return stats_from(totals, implicit_zeros, wanted, role);
  }
};

}  // namespace

void TensorReader::add(const at::Tensor& tensor, stats::Wanted wanted, Role role,
                       TensorInfo& info) {
  try {
    read(tensor, wanted, role, info);
  } catch (const stats::MemoryGone&) {
    info.stats = missing(info.device, Gap::MemoryGone, role);
  }
}

void TensorReader::read(const at::Tensor& tensor, stats::Wanted wanted, Role role,
                        TensorInfo& info) {
  const bool plain = is_plain(tensor);
  if (!plain && is_wrapper(tensor)) return;
  if (const c10::Device device = own_device(tensor);
      !device.is_cpu() && !device.is_meta() && !runs_eagerly(device)) {
    info.stats = missing(info.device, Gap::Unreadable, role);
  } else if (plain) {
    wanted = possible_for(tensor, wanted);
    if (!wanted.any() || !is_readable(tensor)) return;
    // A nested tensor is read through a buffer of another shape.
    wanted.box = wanted.summary && !wanted.partial && role != Role::Unwritten &&
                 tensor.sizes().equals(info.shape);
    wanted.rows = wanted.rows && (role == Role::Result || role == Role::View) && takes_rows(tensor);
    if (!tensor.is_cpu()) return add_parts({{{tensor, wanted, role}}, 0, &info});
    const stats::Totals totals = stats::measure(strided_view(tensor), wanted, run_on_torch_threads);
    info.stats = stats_from({&totals, 1}, 0, wanted, role);
  } else if (tensor.is_sparse() || tensor.key_set().has_any(c10::sparse_csr_ks)) {
    add_sparse(tensor, wanted, role, info);
  } else if (const at::Tensor same = plain_equivalent(tensor); same.defined() && is_plain(same)) {
    add(same, wanted, role, info);
  }
}

bool TensorReader::takes_rows(const at::Tensor& tensor) {
  const int64_t rows = count_rows(strided_view(tensor));
  // The fingerprints of a convolution's 3 x 3 kernels would be larger than the kernels.
  if (tensor.dim() > 3 && tensor.size(-1) < static_cast<int64_t>(stats::kRowSums)) return false;
  // Rows are read without a guard against faults.
  if (rows == 0 || rows > rows_left_ || (tensor.is_cpu() && !is_torchs_memory(tensor)))
    return false;
  rows_left_ -= rows;
  return true;
}

void TensorReader::add_zeros(const at::Tensor& tensor, stats::Wanted wanted, Role role,
                             TensorInfo& info) {
  std::optional<stats::Totals> totals;
  if (can_be_read(tensor) && !tensor.is_cpu() && !tensor.is_conj() && !tensor.is_neg()) {
    const NumberFormat format = number_format(tensor.scalar_type());
    // float8_e8m0fnu has no zero, so the 8-bit floats are simply read.
    if (!format.opaque && !is_float8(format.scalar) &&
        DeviceAccess(tensor.device()).obstacle() == Gap::None) {
      totals = stats::totals_of_zeros(tensor.numel() * (format.complex ? 2 : 1), wanted);
    }
  }
  if (!totals) return add(tensor, wanted, role, info);
  info.stats = totals->stats(wanted);
}

void TensorReader::add_sparse(const at::Tensor& tensor, stats::Wanted wanted, Role role,
                              TensorInfo& info) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  at::Tensor stored;
  std::vector<at::Tensor> indices;
  if (const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(impl)) {
    // Repeated positions add up, so the stored values would not be the tensor's.
    if (!coo->coalesced()) return;
    stored = coo->values();
    indices = {coo->indices()};
  } else if (const auto* compressed = dynamic_cast<const at::SparseCsrTensorImpl*>(impl)) {
    stored = compressed->values();
    indices = {compressed->compressed_indices(), compressed->plain_indices()};
  }
  if (!can_be_read(stored)) return;
  wanted = possible_for(stored, wanted);
  wanted.sketch = wanted.rows = false;  // the stored values are not at their logical positions
  Queued reading{{{stored, wanted, role}},
                 (tensor.numel() - stored.numel()) * (stored.is_complex() ? 2 : 1),
                 &info};
  for (const at::Tensor& positions : wanted.hash ? indices : std::vector<at::Tensor>()) {
    if (!can_be_read(positions)) return;
    reading.parts.push_back({positions, {.hash = true}, role});
  }
  if (wanted.any()) add_parts(std::move(reading));
}

void TensorReader::add_parts(Queued reading) {
  const auto needs_device = [](const TensorRequest& part) {
    return !part.tensor.is_cpu() && part.tensor.numel() > 0;
  };
  const TensorRequest& first = reading.parts.front();
  if (std::ranges::any_of(reading.parts, needs_device)) {
    awaits_results_ |= first.role == Role::Result;
    return queued_.push_back(std::move(reading));
  }
  std::vector<stats::Totals> totals;
  for (const TensorRequest& part : reading.parts)
    totals.push_back(stats::measure(strided_view(part.tensor), part.wanted, run_on_torch_threads));
  reading.info->stats = stats_from(totals, reading.implicit_zeros, first.wanted, first.role);
}

void TensorReader::send_queued() {
  const auto order = [](const Queued& reading) {
    return std::pair(reading.info->device.id(), reading.parts.front().role == Role::Suspect);
  };
  if (!std::ranges::is_sorted(queued_, {}, order)) std::ranges::stable_sort(queued_, {}, order);
  for (std::span rest(queued_); !rest.empty();) {
    const auto same_device = [&](const Queued& next) {
      return next.info->device == rest.front().info->device;
    };
    const size_t count = std::min<size_t>(
        kMaxTensorsInGroup, std::ranges::partition_point(rest, same_device) - rest.begin());
    if (!send_group(rest.first(count))) send_group(rest.first(count));
    rest = rest.subspan(count);
  }
  queued_.clear();
}

bool TensorReader::send_group(std::span<Queued> group) {
  std::vector<TensorRequest> requests;
  requests.reserve(group.size());
  bool has_results = false;
  for (const Queued& reading : group) {
    for (TensorRequest part : reading.parts) {
      has_results |= part.role == Role::Result;
      // The op's results are on another device, so this one cannot tell whether the input matters.
      if (part.role == Role::Suspect && !has_results) part.role = Role::Input;
      requests.push_back(std::move(part));
    }
  }
  const QueuedRead sent = read_on_device(requests, group.front().info->device, needs_);

  bool exact = true;
  size_t next = 0;
  for (const Queued& reading : group) {
    const size_t first = std::exchange(next, next + reading.parts.size());
    const auto parts = std::span(requests).subspan(first, reading.parts.size());
    TensorInfo& info = *reading.info;
    if (const Gap gap = std::ranges::max(parts, {}, &TensorRequest::gap).gap; gap != Gap::None) {
      info.stats = missing(info.device, gap, parts[0].role);
      continue;
    }
    const auto late = std::make_shared<LateReading>();
    std::tie(late->sent, late->first_part, late->parts, late->implicit_zeros) =
        std::tuple(sent, first, parts.size(), reading.implicit_zeros);
    std::tie(late->wanted, late->role, late->device) =
        std::tie(parts[0].wanted, parts[0].role, info.device);
    if (waits_) late->wait(stats::Wait::InOp);
    if (sent.ring != nullptr && !(waits_ && late->ready())) {
      info.late = late;
      continue;
    }
    info.stats = late->get();
    const auto& summary = info.stats.summary;
    const bool lacks_box = summary && !summary->all_finite() && late->wanted.box && !info.stats.box;
    exact &= sent.ring == nullptr || !summary || !(std::isnan(summary->norm) || lacks_box);
  }
  return exact;
}

}  // namespace simple_trace::capture
