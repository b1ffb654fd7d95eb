#include "capture/collectors/stats/torch_op_reader.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <bit>
#include <cmath>
#include <map>
#include <numeric>

#include "base/mix.h"
#include "capture/collectors/stats/own_ops.h"
#include "capture/collectors/stats/torch_op_totals.h"
#include "event/gaps.h"
#include "stats/cuda/libraries.h"

namespace simple_trace::capture {
namespace {

constexpr int64_t kTorchOpRingBytes = 32 << 20;
constexpr size_t kStampSourceBytes = 64;
// Joining tensors copies them, which pays only if it saves several launches.
constexpr size_t kFewestJoined = 3;
constexpr size_t kMostBytesJoined = 32 << 20;

class TorchOpRead final : public stats::PendingRead {
 public:
  struct Part {
    size_t request;
    stats::Role role;
    size_t offset;
    QueuedResult::Add add;
    std::atomic<bool>* needs_care;
  };

  using PendingRead::PendingRead;

  std::vector<Part> parts;

 private:
  void unpack(const std::byte* contents) override {
    for (const Part& part : parts) {
      if (part.role == stats::Role::Suspect && !has_bad_result) return;
      stats::Totals& sum = totals[part.request];
      part.add(contents + part.offset, sum);
      has_bad_result |= part.role == stats::Role::Result && !sum.all_finite();
      if (part.needs_care != nullptr && (std::isnan(sum.squares) || !sum.all_finite()))
        *part.needs_care = true;
    }
  }
};

at::Tensor pinned_memory(c10::Device device) {
  return at::detail::empty_generic(
      {kTorchOpRingBytes}, at::globalContext().getPinnedMemoryAllocator(device.type()),
      c10::DispatchKeySet(c10::DispatchKey::CPU), at::kByte, std::nullopt);
}

void copy_to_host(const at::Tensor& from, void* to) {
  at::from_blob(to, from.sizes(), from.scalar_type()).copy_(from, /*non_blocking=*/true);
}

// What is queued for one request.
struct Work {
  Effort effort;
  std::atomic<bool>* needs_care;  // null if its statistics are not reported
  std::vector<QueuedResult> outcomes{};
};

// The positions of the requests, in groups that are read together.
std::vector<std::vector<size_t>> batches_of(std::span<const TensorRequest> requests,
                                            std::span<const Work> work) {
  std::vector<std::vector<size_t>> batches;
  // The batch that is being filled, and how many more bytes it takes.
  std::map<std::pair<c10::ScalarType, Effort>, std::pair<size_t, size_t>> open;
  for (size_t i = 0; i < requests.size(); ++i) {
    const at::Tensor& tensor = requests[i].tensor;
    if (!can_be_joined(tensor, work[i].effort)) {
      batches.push_back({i});
      continue;
    }
    auto& [batch, room] = open[{tensor.scalar_type(), work[i].effort}];
    if (tensor.nbytes() > room) {
      std::tie(batch, room) = std::pair(batches.size(), kMostBytesJoined);
      batches.emplace_back();
    }
    room -= tensor.nbytes();
    batches[batch].push_back(i);
  }
  return batches;
}

void queue_batch(std::span<const size_t> batch, std::span<const TensorRequest> requests,
                 std::span<Work> work) {
  if (batch.size() < kFewestJoined) {
    for (const size_t i : batch)
      work[i].outcomes = queue_totals(requests[i].tensor, requests[i].wanted, work[i].effort);
    return;
  }
  std::vector<at::Tensor> tensors;
  for (const size_t i : batch) tensors.push_back(requests[i].tensor);
  auto outcomes = queue_joined_summaries(tensors, work[batch.front()].effort);
  for (size_t n = 0; n < batch.size(); ++n) work[batch[n]].outcomes = std::move(outcomes[n]);
}

// Gives the parts their offsets, and returns their bytes in that order, as few tensors. Those whose
// sizes are the roundest come first, so that each is aligned with no padding.
std::vector<at::Tensor> pack(std::span<const at::Tensor> outcomes,
                             std::span<TorchOpRead::Part> parts) {
  std::vector<size_t> order(parts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t i) { return std::countr_zero(outcomes[i].nbytes()); });
  std::vector<at::Tensor> packed;
  for (size_t offset = 0; const size_t i : order) {
    parts[i].offset = std::exchange(offset, offset + outcomes[i].nbytes());
    packed.push_back(outcomes[i].view(-1).view(at::kByte));
  }
  return packed.size() < kFewestJoined ? packed : std::vector{at::cat(packed)};
}

}  // namespace

stats::Gap gap_after(const std::exception& error) {
  if (const auto* failure = dynamic_cast<const stats::cuda::CudaError*>(&error))
    return failure->gap;
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) return stats::Gap::NoMemory;
  return is_device_error(error.what()) ? stats::Gap::DeviceError : stats::Gap::Unreadable;
}

TorchOpReader::TorchOpReader(c10::Device device)
    : memory_(pinned_memory(device)),
      ring_(std::span(static_cast<std::byte*>(memory_.mutable_data_ptr()), memory_.nbytes())
                .subspan(kStampSourceBytes)) {
  *static_cast<uint64_t*>(memory_.mutable_data_ptr()) = stats::ResultRing::kStamp;
}

std::shared_ptr<stats::PendingRead> TorchOpReader::read(std::span<TensorRequest> requests,
                                                        Symbol device_name, bool learns,
                                                        stats::ReadStream stream) {
  const OwnOps own_ops;
  std::vector<Work> work;
  for (auto& [tensor, wanted, role, gap] : requests) {
    const uint64_t kind = mix(tensor.numel()) + static_cast<uint64_t>(tensor.scalar_type());
    std::atomic<bool>& needs_care = needs_care_[kind % needs_care_.size()];
    const bool is_reported = role != stats::Role::Suspect && role != stats::Role::Unwritten;
    const Effort effort = !is_reported           ? Effort::Extremes
                          : learns && needs_care ? Effort::Boxed
                          : wanted.hash          ? Effort::Exact
                                                 : Effort::Quick;
    if (!is_reported) wanted = {.summary = wanted.summary, .box = wanted.box};
    work.push_back({effort, is_reported ? &needs_care : nullptr});
  }
  for (const std::vector<size_t>& batch : batches_of(requests, work)) {
    try {
      queue_batch(batch, requests, work);
    } catch (const std::exception& error) {
      // A backend may lack an op or a dtype, which leaves its other tensors readable.
      if (gap_after(error) != stats::Gap::Unreadable) throw;
      for (const size_t i : batch) requests[i].gap = stats::Gap::Unreadable;
      if (work[batch.front()].needs_care != nullptr)
        report_gap(device_name, stats::Gap::Unreadable, error.what());
    }
  }

  const auto pending = std::make_shared<TorchOpRead>(requests.size());
  pending->stream = std::move(stream);
  std::vector<at::Tensor> outcomes;
  size_t bytes = 0;
  for (size_t i = 0; i < requests.size(); ++i) {
    for (auto& [tensor, add] : work[i].outcomes) {
      pending->parts.push_back({i, requests[i].role, 0, std::move(add), work[i].needs_care});
      bytes += outcomes.emplace_back(tensor).nbytes();
    }
  }
  const std::vector<at::Tensor> packed = pack(outcomes, pending->parts);
  // Made anew each time: a lasting tensor would be a leak in a CUDA graph's private memory pool.
  const at::Tensor stamp = at::empty({1}, requests.front().tensor.options().dtype(at::kLong));
  stamp.copy_(at::from_blob(memory_.mutable_data_ptr(), {1}, at::kLong), /*non_blocking=*/true);
  const auto address = ring_.expect(pending, bytes);
  if (!address) return pending;
  try {
    for (size_t offset = 0; const at::Tensor& part : packed)
      copy_to_host(part, address->contents + std::exchange(offset, offset + part.nbytes()));
    copy_to_host(stamp, address->stamp);
  } catch (const std::exception& error) {
    ring_.lose(*pending, gap_after(error));
    throw;
  }
  return pending;
}

}  // namespace simple_trace::capture
