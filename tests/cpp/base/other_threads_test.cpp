#include "base/other_threads.h"

#include <pthread.h>

#include <future>
#include <thread>

#include "base/clock.h"
#include "catch.h"

namespace simple_trace {

TEST_CASE("a busy thread is given its time on a processor, and a sleeping one is not awaited") {
  using namespace std::chrono_literals;
  std::promise<void> wake;
  const std::jthread sleeping([woken = wake.get_future()] { woken.wait(); });
  std::atomic<bool> spins = false;
  std::jthread busy([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) spins = true;
  });
  while (!spins) std::this_thread::yield();
  const auto cpu_time = [&] {
    clockid_t clock{};
    pthread_getcpuclockid(busy.native_handle(), &clock);
    return std::chrono::nanoseconds(read_clock(clock));
  };

  const auto before = cpu_time();
  let_busy_threads_run(20ms, 60s);
  const auto given = cpu_time() - before;
  wake.set_value();
  CHECK(given >= 20ms);
  CHECK(given < 10s);  // it would be far more if the wait had run to its limit
}

}  // namespace simple_trace
