#include <simple_trace/simple_trace.h>

#include <fstream>
#include <optional>
#include <thread>

#include "catch.h"
#include "pretend_program.h"
#include "recording/format.h"
#include "recording/read/process_exit.h"
#include "scratch_folder.h"

namespace simple_trace {
namespace {

using OpCounts = std::map<std::string, int>;

void serve_requests(const Options& options, std::string_view op, int count) {
  for (int i = 0; i < count; ++i) {
    const TraceGuard guard{options};
    run_op(op);
  }
}

size_t streams_in(const std::string& path) {
  recording::Reader reader{std::filesystem::path(path)};
  std::set<uint32_t> streams;
  while (const recording::ReadEvent* event = reader.next()) streams.insert(event->stream);
  return streams.size();
}

}  // namespace

TEST_CASE("a guard for one thread can be overridden only by that thread") {
  const ScratchFolder folder;
  {
    const TraceGuard all{{.output = folder / "all.trace"}};
    const TraceGuard own{{.output = folder / "own.trace", .this_thread = true}};
    std::optional<TraceGuard> later;
    std::jthread([&] {
      run_op("elsewhere");
      later.emplace(Options{.output = folder / "later.trace"});
      run_op("elsewhere");
    }).join();
    run_op("here");
    later.reset();
    serve_requests({.output = folder / "inner.trace"}, "inner", 1);
    run_op("here");
  }
  CHECK(ops_in(folder / "all.trace") == OpCounts{{"elsewhere", 1}});
  CHECK(ops_in(folder / "later.trace") == OpCounts{{"elsewhere", 1}});
  CHECK(ops_in(folder / "own.trace") == OpCounts{{"here", 2}});
  CHECK(ops_in(folder / "inner.trace") == OpCounts{{"inner", 1}});
}

TEST_CASE("only the thread with the guard is told that it is traced") {
  const TraceGuard own{{.output = "/dev/null", .this_thread = true}};
  bool elsewhere = true;
  std::jthread([&] { elsewhere = using_simple_trace(); }).join();
  CHECK((using_simple_trace() && !elsewhere));
}

TEST_CASE("requests use few streams, whatever their threads and options") {
  const ScratchFolder folder;
  const Options plain{.output = folder / "run.trace", .this_thread = true};
  const Options other{.timing = false, .output = folder / "run.trace", .this_thread = true};
  constexpr int kThreads = 8;
  constexpr int kRequests = 200;
  const TraceGuard around{{.output = folder / "around.trace"}};
  {
    std::vector<std::jthread> threads(kThreads);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < kRequests; ++i) {
          run_op("between");
          serve_requests(plain, "old thread", 1);
          std::jthread([&] { serve_requests(other, std::to_string(gettid()), 1); });
        }
      });
    }
  }
  CHECK(ops_in(plain.output)["old thread"] == kThreads * kRequests);
  CHECK(streams_in(plain.output) <= 2 * kThreads + 1);
  CHECK(streams_in(folder / "around.trace") == kThreads);
  recording::Reader reader{std::filesystem::path(plain.output)};
  int with_their_own_tid = 0;
  while (const recording::ReadEvent* event = reader.next())
    with_their_own_tid +=
        event->call->op->name.text() == std::to_string(event->call->thread.tid) ? 1 : 0;
  CHECK(with_their_own_tid == 2 * kThreads * kRequests);
}

TEST_CASE("a recording that stays open is started afresh if it is disturbed between requests") {
  namespace fs = std::filesystem;
  const ScratchFolder folder;
  const Options options{.output = folder / "run.trace"};
  std::string afresh = options.output;
  serve_requests(options, "before", 3);
  SECTION("deleted") {
    fs::remove(options.output);
  }
  SECTION("moved") {
    fs::rename(options.output, folder / "moved.trace");
  }
  SECTION("cut") {
    fs::resize_file(options.output, 0);
  }
  SECTION("overwritten") {
    std::fstream(options.output) << std::string(300, 'x');
    afresh = folder / ("run." + std::to_string(getpid()) + ".trace");
  }
  serve_requests(options, "after", 3);
  CHECK(ops_in(afresh) == OpCounts{{"after", 3}});
  if (fs::exists(folder / "moved.trace"))
    CHECK(ops_in(folder / "moved.trace") == OpCounts{{"before", 3}});
}

TEST_CASE("a relative output follows the current folder between requests") {
  const ScratchFolder first;
  const ScratchFolder second;
  REQUIRE(run_process([&] {
            for (const ScratchFolder* folder : {&first, &second, &first}) {
              std::filesystem::current_path(*folder / "");
              serve_requests({.output = "run.trace"}, "a", 3);
            }
          }) == 0);
  CHECK(ops_in(first / "run.trace") == OpCounts{{"a", 6}});
  CHECK(ops_in(second / "run.trace") == OpCounts{{"a", 3}});
  CHECK(std::filesystem::file_size(second / "run.trace") <
        recording::FileHeader::kSizeWithManifest + 1000);
}

TEST_CASE("a crash counts against the recordings that are in use, and no others") {
  using Kind = recording::ProcessExit::Kind;
  const ScratchFolder folder;
  REQUIRE(run_process([&] {
            for (const char* name : {"busy.trace", "idle.trace"})
              serve_requests({.output = folder / name, .this_thread = true}, "a", 3);
            const TraceGuard guard{{.output = folder / "busy.trace", .this_thread = true}};
            run_op("b", [] { std::abort(); });
          }) == -SIGABRT);
  const auto exit_of = [&](const char* name) {
    return recording::Job::at(folder / name).members.front().exit.kind;
  };
  CHECK(exit_of("busy.trace") == Kind::Crashed);
  CHECK(exit_of("idle.trace") == Kind::Untraced);
}

TEST_CASE("requests respect keep, and leave few files open") {
  const ScratchFolder folder;
  const Options kept{.output = folder / "kept.trace", .keep = "64KB"};
  serve_requests(kept, "old", 10'000);
  serve_requests(kept, "new", 10);
  CHECK(std::filesystem::file_size(kept.output) <= 64 << 10);
  CHECK(ops_in(kept.output)["new"] == 10);

  const size_t descriptors = names_in("/proc/self/fd").size();
  for (int round = 0; round < 2; ++round) {
    for (int i = 0; i < 100; ++i)
      serve_requests({.output = folder / (std::to_string(i) + ".trace")}, "a", 2);
  }
  CHECK(names_in("/proc/self/fd").size() <= descriptors + 64);
  CHECK(ops_in(folder / "0.trace") == OpCounts{{"a", 4}});
}

}  // namespace simple_trace
