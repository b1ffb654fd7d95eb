#include "base/call_clock.h"

#include <cmath>
#include <fstream>
#include <string>

#include "base/clock.h"
#include "base/leaked_singleton.h"

namespace simple_trace {
namespace {

constexpr uint64_t kTicksBetweenReadings = 1 << 18;
// A reading that takes longer was interrupted, so its ticks do not belong to its time.
constexpr uint64_t kMostTicksOfReading = 1 << 9;
constexpr int64_t kCalibrationNs = 2'000'000;

// Linux uses the counter only if it runs evenly, and alike on all cores.
bool system_goes_by_ticks() {
  return leaked_singleton([] {
    std::string source;
    std::ifstream("/sys/devices/system/clocksource/clocksource0/current_clocksource") >> source;
    return source == "tsc";
  });
}

}  // namespace

int64_t CallClock::ask_system() {
  if (!system_goes_by_ticks()) return simple_trace::now_ns();
  const uint64_t before = ticks();
  const int64_t time_ns = simple_trace::now_ns();
  const uint64_t taken = ticks() - before;
  if (taken > kMostTicksOfReading) return time_ns;
  latest_ = {before + taken / 2, time_ns};
  if (const int64_t interval_ns = time_ns - calibrated_.time_ns; interval_ns >= kCalibrationNs) {
    const bool has_rate = calibrated_.ticks != 0 && latest_.ticks > calibrated_.ticks;
    usable_ticks_ = has_rate ? kTicksBetweenReadings : 0;
    if (has_rate) {
      ns_per_tick_ = static_cast<uint64_t>(std::ldexp(interval_ns, kFractionBits) /
                                           static_cast<double>(latest_.ticks - calibrated_.ticks));
    }
    calibrated_ = latest_;
  }
  return time_ns;
}

}  // namespace simple_trace
