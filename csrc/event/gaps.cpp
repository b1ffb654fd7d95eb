#include "event/gaps.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

#include "base/messages.h"
#include "base/text.h"

namespace simple_trace {
namespace {

using stats::Gap;

// A damaged recording may name any number of devices.
constexpr size_t kMaxGapCounts = 256;

struct GapWording {
  std::string_view name;
  std::string_view reason;
};
// In the order of Gap.
constexpr GapWording kGapWordings[] = {
    {"", ""},
    {"captured", "their ops were captured into a graph, and nothing inside a replay is seen"},
    {"never_arrived", "the device had not delivered them when the trace ended or gave up waiting"},
    {"device_error", "the device failed"},
    {"no_memory", "the device had no memory left for reading them"},
    {"forked", "a forked process cannot use its parent's device"},
    {"unreadable", "the tracer cannot read them on this device"},
    {"memory_gone", "their memory is no longer there, as when a mapped file has been rewritten"}};
static_assert(std::size(kGapWordings) == static_cast<size_t>(Gap::MemoryGone) + 1);

const GapWording& wording_of(Gap gap) {
  return kGapWordings[static_cast<size_t>(gap)];
}

void add_gap(const GapCount& added, std::vector<GapCount>& counts) {
  const auto found = std::ranges::find_if(counts, [&](const GapCount& count) {
    return count.device == added.device && count.gap == added.gap;
  });
  if (found != counts.end()) {
    found->tensors += added.tensors;
  } else if (counts.size() < kMaxGapCounts) {
    counts.push_back(added);
  }
}

}  // namespace

void report_gap(Symbol device, Gap gap, std::string_view detail) {
  report_later(fmt::format("some tensors on {} have no statistics and are not checked: {}",
                           device.text(), wording_of(gap).reason),
               first_line(detail));
}

std::string_view GapCount::name() const {
  return wording_of(gap).name;
}

std::string_view GapCount::reason() const {
  return wording_of(gap).reason;
}

void count_gaps(const Call& call, const Values& values, std::vector<GapCount>& counts) {
  for (const Value& value : values) {
    const TensorInfo& tensor = value.tensor;
    if (value.kind != Value::Kind::Tensor || tensor.stats.gap == Gap::None) continue;
    add_gap({tensor.device, tensor.stats.gap, 1, call.head()}, counts);
  }
}

void add_gaps(std::span<const GapCount> more, std::vector<GapCount>& counts) {
  for (const GapCount& added : more) add_gap(added, counts);
}

bool is_device_error(std::string_view message) {
  constexpr std::string_view kSigns[] = {"device-side assert",
                                         "illegal memory access",
                                         "illegal instruction",
                                         "misaligned address",
                                         "launch failure",
                                         "launch timed out",
                                         "ECC error",
                                         "NVLink error",
                                         "hardware stack error",
                                         "invalid program counter",
                                         "STATUS_EXECUTION_FAILED",
                                         "DEVICE_LOST"};
  return std::ranges::any_of(
      kSigns, [&](std::string_view sign) { return message.find(sign) != std::string_view::npos; });
}

}  // namespace simple_trace
