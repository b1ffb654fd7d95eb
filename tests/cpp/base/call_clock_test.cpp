#include "base/call_clock.h"

#include <thread>

#include "base/clock.h"
#include "catch.h"

namespace simple_trace {

TEST_CASE("the clock of calls keeps to the system's, and never goes back") {
  constexpr int64_t kToleranceNs = 1000;
  CallClock clock;
  int64_t last = 0;
  int wrong = 0;
  for (int i = 0; i < 300'000; ++i) {
    if (i % 50'000 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
    const int64_t before = now_ns();
    const int64_t time = clock.now_ns();
    if (time < last || time < before - kToleranceNs || time > now_ns() + kToleranceNs) ++wrong;
    last = time;
  }
  CHECK(wrong == 0);
}

}  // namespace simple_trace
