#include "dispatch/torch_op_reader.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cmath>

#include "dispatch/own_ops.h"
#include "dispatch/torch_op_totals.h"
#include "trace/gaps.h"
#include "values/cuda/libraries.h"
#include "values/hash.h"

namespace simple_trace::dispatch {
namespace {

constexpr int64_t kTorchOpInboxBytes = 32 << 20;
constexpr size_t kStampSourceBytes = 64;
constexpr size_t kPartAlignment = 16;

class TorchOpParcel final : public values::Parcel {
 public:
  struct Part {
    size_t request;
    values::Role role;
    size_t offset;
    Outcome::Add add;
    std::atomic<bool>* needs_care;
  };

  using Parcel::Parcel;

  std::vector<Part> parts;

 private:
  void unpack(const std::byte* contents) override {
    for (const Part& part : parts) {
      if (part.role == values::Role::Suspect && !troubled) return;
      values::Totals& sum = totals[part.request];
      part.add(contents + part.offset, sum);
      troubled |= part.role == values::Role::Result && !sum.all_finite();
      if (part.needs_care != nullptr && std::isnan(sum.squares)) *part.needs_care = true;
    }
  }
};

// Pinned where the backend has such memory, since a copy to any other may wait for the device.
at::Tensor host_memory(c10::Device device) {
  const OwnOps own_ops;
  at::Tensor memory = at::empty({kTorchOpInboxBytes}, at::kByte);
  try {
    return at::detail::empty_generic({kTorchOpInboxBytes},
                                     at::globalContext().getPinnedMemoryAllocator(device.type()),
                                     memory.key_set(), at::kByte, std::nullopt);
  } catch (const c10::Error&) {
    return memory;
  }
}

void copy_to_host(const at::Tensor& from, void* to) {
  at::from_blob(to, from.sizes(), from.scalar_type()).copy_(from, /*non_blocking=*/true);
}

}  // namespace

values::Gap gap_after(const std::exception& error) {
  if (const auto* failure = dynamic_cast<const values::cuda::Failure*>(&error)) return failure->gap;
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) return values::Gap::NoMemory;
  return is_device_error(error.what()) ? values::Gap::DeviceError : values::Gap::Unreadable;
}

TorchOpReader::TorchOpReader(c10::Device device)
    : memory_(host_memory(device)),
      inbox_(std::span(static_cast<std::byte*>(memory_.mutable_data_ptr()), memory_.nbytes())
                 .subspan(kStampSourceBytes)) {
  *static_cast<uint64_t*>(memory_.mutable_data_ptr()) = values::Inbox::kStamp;
}

std::shared_ptr<values::Parcel> TorchOpReader::read(
    std::span<TensorRequest> requests, Symbol device_name, bool learns,
    std::function<bool(values::Wait)> finish_stream) {
  const OwnOps own_ops;
  const auto parcel = std::make_shared<TorchOpParcel>(requests.size());
  parcel->finish_stream = std::move(finish_stream);
  std::vector<at::Tensor> to_send;
  size_t bytes = 0;
  for (size_t i = 0; i < requests.size(); ++i) {
    auto& [tensor, wanted, role, gap] = requests[i];
    const uint64_t kind = values::mix(tensor.numel()) + static_cast<uint64_t>(tensor.scalar_type());
    std::atomic<bool>& needs_care = needs_care_[kind % needs_care_.size()];
    const bool is_shown = role != values::Role::Suspect && role != values::Role::Unwritten;
    const Effort effort = !is_shown                               ? Effort::Extremes
                          : wanted.hash || (learns && needs_care) ? Effort::Exact
                                                                  : Effort::Quick;
    if (!is_shown) wanted = {.summary = wanted.summary};
    try {
      for (Outcome& outcome : queue_totals(tensor, wanted, effort)) {
        parcel->parts.push_back(
            {i, role, bytes, std::move(outcome.add), is_shown ? &needs_care : nullptr});
        bytes += (outcome.tensor.nbytes() + kPartAlignment - 1) / kPartAlignment * kPartAlignment;
        to_send.push_back(std::move(outcome.tensor));
      }
    } catch (const std::exception& error) {
      // A backend may lack an op or a dtype, which leaves its other tensors readable.
      if (gap_after(error) != values::Gap::Unreadable) throw;
      gap = values::Gap::Unreadable;
      if (is_shown) report_gap(device_name, gap, error.what());
    }
  }

  // Made anew each time: a lasting tensor would be a leak in a CUDA graph's private memory pool.
  const at::Tensor stamp = at::empty({1}, requests.front().tensor.options().dtype(at::kLong));
  stamp.copy_(at::from_blob(memory_.mutable_data_ptr(), {1}, at::kLong), /*non_blocking=*/true);
  const auto address = inbox_.expect(parcel, bytes);
  if (!address) return parcel;
  try {
    for (size_t i = 0; i < to_send.size(); ++i)
      copy_to_host(to_send[i], address->contents + parcel->parts[i].offset);
    copy_to_host(stamp, address->stamp);
  } catch (const std::exception& error) {
    inbox_.lose(*parcel, gap_after(error));
    throw;
  }
  return parcel;
}

}  // namespace simple_trace::dispatch
