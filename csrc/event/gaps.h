#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "event/call.h"

// A gap is a tensor whose statistics could not be read. Gaps are always reported, because silence
// would suggest that the tensor was healthy.
namespace simple_trace {

// For the live trace. It is said once for each device and reason; see report_later().
void report_gap(Symbol device, stats::Gap gap, std::string_view detail = {});

// The tensors of a recording that one device gave no statistics for, for one reason.
struct GapCount {
  Symbol device;
  stats::Gap gap;
  uint64_t tensors = 0;
  Call first;  // without its values

  [[nodiscard]] std::string_view name() const;
  [[nodiscard]] std::string_view reason() const;
};
// Adds the gaps among `values`, which are the call's arguments or its results.
void count_gaps(const Call& call, const Values& values, std::vector<GapCount>& counts);

// Adds those of another recording.
void add_gaps(std::span<const GapCount> more, std::vector<GapCount>& counts);

// Whether an op's error is one that a device reports late, and that leaves it unusable.
bool is_device_error(std::string_view message);
inline constexpr std::string_view kSyncAdvice =
    "a device reports its errors late, so an earlier op may be the cause: run again with the "
    "option sync to have the guilty op raise it";

}  // namespace simple_trace
