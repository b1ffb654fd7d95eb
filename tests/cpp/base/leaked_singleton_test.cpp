#include "base/leaked_singleton.h"

#include <unistd.h>

#include <latch>
#include <thread>

#include "catch.h"
#include "pretend_program.h"

namespace simple_trace {
namespace {

std::latch making_began(1);
std::latch making_may_end(1);
std::atomic<int> makings{0};

// The first thread to ask is held up in the middle of making the value.
int& slow_value() {
  return leaked_singleton([] {
    const int number = ++makings;
    if (number == 1) {
      making_began.count_down();
      making_may_end.wait();
    }
    return number;
  });
}

}  // namespace

TEST_CASE("a lasting value that another thread is making holds up neither a thread nor a child") {
  const int* seen_by_slow_thread = nullptr;
  std::thread slow([&] { seen_by_slow_thread = &slow_value(); });
  making_began.wait();

  CHECK(run_process([] { _exit(slow_value()); }) == 2);
  const int& value = slow_value();
  making_may_end.count_down();
  slow.join();

  CHECK(value == 2);
  CHECK(seen_by_slow_thread == &value);
  CHECK(&slow_value() == &value);
  CHECK(makings == 2);
}

}  // namespace simple_trace
