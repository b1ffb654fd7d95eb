#include "capture/collectors/stats/copying_reader.h"

#include <ATen/Context.h>
#include <c10/core/Event.h>

#include "capture/collectors/stats/own_ops.h"
#include "capture/collectors/stats/torch_op_reader.h"
#include "capture/describe/tensor_memory.h"
#include "event/gaps.h"
#include "stats/measure.h"

namespace simple_trace::capture {
namespace {

class CopiedRead final : public stats::PendingRead {
 public:
  using PendingRead::PendingRead;

 private:
  void unpack(const std::byte* /*contents*/) override {}
};

}  // namespace

// torch has no way to ask, except by trying.
bool needs_blocking_copies(const c10::Stream& stream) {
  try {
    c10::Event(stream.device_type()).record(stream);
    return at::globalContext().getPinnedMemoryAllocator(stream.device_type()) == nullptr;
  } catch (const c10::Error&) {
    return true;
  }
}

std::shared_ptr<stats::PendingRead> read_by_copying(std::span<TensorRequest> requests,
                                                    Symbol device_name) {
  using stats::Role;
  const OwnOps own_ops;
  const auto pending = std::make_shared<CopiedRead>(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    auto& [tensor, wanted, role, gap] = requests[i];
    if (role == Role::Suspect && !pending->has_bad_result) break;
    try {
      const at::Tensor copy = tensor.to(at::kCPU);
      pending->totals[i] = stats::measure(strided_view(copy), wanted);
      pending->has_bad_result |= role == Role::Result && !pending->totals[i].all_finite();
    } catch (const std::exception& error) {
      if (gap_after(error) != stats::Gap::Unreadable) throw;
      gap = stats::Gap::Unreadable;
      if (role == Role::Result || role == Role::Input) report_gap(device_name, gap, error.what());
    }
  }
  return pending;
}

}  // namespace simple_trace::capture
