#include <simple_trace/simple_trace.h>

#include <atomic>
#include <future>
#include <map>
#include <optional>
#include <thread>

#include "catch.h"
#include "pretend_program.h"
#include "recording/files/lineage.h"
#include "scratch_folder.h"

namespace simple_trace {

TEST_CASE("a thread closes the sink of an ended session without holding the process's lock") {
  // Another thread could be holding the recorder's lock, and waiting for that one.
  struct AsksForLock final : PendingStats {
    mutable std::optional<bool> was_free;

    [[nodiscard]] bool ready() const override { return false; }
    [[nodiscard]] stats::TensorStats get() const override { return {}; }
    void wait(stats::Wait /*how*/) const override {
      was_free = std::async(std::launch::async, [] {
                   return std::unique_lock(process::mutex(), std::try_to_lock).owns_lock();
                 }).get();
    }
  };
  const ScratchFolder folder;
  const auto late = std::make_shared<AsksForLock>();
  const TraceGuard guard{{.norms = true, .output = folder / "run.trace"}};
  ThreadSink& sink = *ThreadState::current()->sink();
  Call call;
  sink.begin(Op::intern(Symbol("op"), Symbol("CPU"), 0), call);
  sink.call_into(call);
  call.results.add(Value::Kind::Tensor).tensor.late = late;
  sink.step_out(call);
  sink.end();
  sink.session().ended = true;
  ++process::generation;
  CHECK(ThreadState::current()->sink() == nullptr);
  CHECK(late->was_free == true);
}

TEST_CASE("naming another output changes no string that was in the environment") {
  files::tell_descendants("first.trace", {.id = 1});
  const char* before = std::getenv(files::kOwnersVariable);
  const std::string copy = before;
  files::tell_descendants("second.trace", {.id = 2});
  CHECK(copy == before);
  CHECK(copy != std::getenv(files::kOwnersVariable));
}

TEST_CASE("the newest switch or living guard decides") {
  const ScratchFolder folder;
  std::optional<TraceGuard> older(std::in_place, Options{.output = folder / "older"});
  std::optional<TraceGuard> newer(std::in_place, Options{.output = folder / "newer"});
  older.reset();
  run_op("a");
  disable_simple_trace();
  CHECK_FALSE(using_simple_trace());
  {
    const TraceGuard inner{{.output = folder / "inner"}};
    run_op("b");
  }
  CHECK_FALSE(using_simple_trace());
  newer.reset();
  CHECK_FALSE(using_simple_trace());
  CHECK_FALSE(std::filesystem::exists(folder / "older"));
  CHECK(read_lines(folder / "newer").size() == 2);
  CHECK(read_lines(folder / "inner").size() == 2);
}

TEST_CASE("a refused enable changes nothing") {
  const ScratchFolder folder;
  const TraceGuard guard{{.output = folder / "kept"}};
  CHECK_THROWS_AS(enable_simple_trace({.output = "/dev/null/trace.txt"}), std::invalid_argument);
  CHECK_THROWS_AS(enable_simple_trace({.output = folder / ""}), std::invalid_argument);
  run_op("a");
  CHECK(read_lines(folder / "kept").size() == 2);
}

TEST_CASE("an earlier run's file is kept, and this run's is appended to") {
  const ScratchFolder folder;
  const std::string earlier = "[7.7] Call into OP: crash -> CPU (#0)";
  std::ofstream(folder / "run.txt") << earlier << '\n';
  for (int i = 0; i < 2; ++i) {
    const TraceGuard guard{{.output = folder / "run.txt"}};
    run_op("a");
  }
  CHECK(read_lines(folder / "run.txt.old") == std::vector{earlier});
  const auto lines = read_lines(folder / "run.txt");
  REQUIRE(lines.size() == 4);
  CHECK(lines.back().ends_with("(#1)"));
}

TEST_CASE("every call steps out although another thread keeps switching") {
  const ScratchFolder folder;
  const Options options{.output = folder / "run.txt"};
  std::atomic<int> busy = 4;
  std::atomic<int> switches = 0;
  {
    const TraceGuard guard{options};
    run_op("first");
    std::vector<std::jthread> threads(busy);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        // On a busy machine, a fixed number of ops may all run while tracing is off.
        for (int i = 0; i < 1000 || switches < 20; ++i) run_op("outer", [] { run_op("inner"); });
        --busy;
      });
    }
    while (busy > 0) {
      disable_simple_trace();
      enable_simple_trace(options);
      std::this_thread::sleep_for(std::chrono::microseconds(50));
      ++switches;
    }
    disable_simple_trace();
  }
  std::map<std::string, std::vector<std::string>> open_by_thread;
  for (const std::string& line : read_lines(options.output)) {
    auto& open = open_by_thread[line.substr(0, line.find(']'))];
    const std::string call = line.substr(line.find("OP: "));
    if (contains(line, "Call into")) {
      open.push_back(call);
    } else {
      REQUIRE((!open.empty() && open.back() == call));
      open.pop_back();
    }
  }
  CHECK(open_by_thread.size() > 1);
  for (const auto& [thread, open] : open_by_thread) CHECK(open.empty());
}

}  // namespace simple_trace
