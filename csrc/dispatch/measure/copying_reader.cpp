#include "dispatch/measure/copying_reader.h"

#include <ATen/Context.h>
#include <c10/core/Event.h>

#include "dispatch/describe/tensor_memory.h"
#include "dispatch/measure/own_ops.h"
#include "dispatch/measure/torch_op_reader.h"
#include "event/gaps.h"
#include "values/measure.h"

namespace simple_trace::dispatch {
namespace {

class CopiedParcel final : public values::Parcel {
 public:
  using Parcel::Parcel;

 private:
  void unpack(const std::byte* /*contents*/) override {}
};

}  // namespace

// torch has no way to ask, except by trying.
bool is_young_backend(const c10::Stream& stream) {
  try {
    c10::Event(stream.device_type()).record(stream);
    return at::globalContext().getPinnedMemoryAllocator(stream.device_type()) == nullptr;
  } catch (const c10::Error&) {
    return true;
  }
}

std::shared_ptr<values::Parcel> read_by_copying(std::span<TensorRequest> requests,
                                                Symbol device_name) {
  using values::Role;
  const OwnOps own_ops;
  const auto parcel = std::make_shared<CopiedParcel>(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    auto& [tensor, wanted, role, gap] = requests[i];
    if (role == Role::Suspect && !parcel->troubled) break;
    try {
      const at::Tensor copy = tensor.to(at::kCPU);
      parcel->totals[i] = values::measure(strided_view(copy), wanted);
      parcel->troubled |= role == Role::Result && !parcel->totals[i].all_finite();
    } catch (const std::exception& error) {
      if (gap_after(error) != values::Gap::Unreadable) throw;
      gap = values::Gap::Unreadable;
      if (role == Role::Result || role == Role::Input) report_gap(device_name, gap, error.what());
    }
  }
  return parcel;
}

}  // namespace simple_trace::dispatch
