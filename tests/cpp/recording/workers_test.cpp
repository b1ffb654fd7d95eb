#include "recording/files/workers.h"

#include "catch.h"
#include "pretend_program.h"
#include "recording/format.h"
#include "scratch_folder.h"

namespace simple_trace {
namespace {

uint64_t bytes_in_folder(const std::string& folder) {
  uint64_t bytes = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) bytes += entry.file_size();
  return bytes;
}

void run_epoch(const std::string& op, int ops) {
  const auto work = [&] { run_ops(op, ops); };
  for (const int pid : {start_process(work), start_process(work)}) must(wait_for(pid) == 0);
}

}  // namespace

TEST_CASE("many workers leave few files, and lose no op") {
  const ScratchFolder folder;
  const bool is_ranked = GENERATE(false, true);
  const int status = run_process([&] {
    if (is_ranked) set_rank_variables(1, 2);
    enable_simple_trace({.output = folder / "run.trace"});
    run_op("main");
    for (int epoch = 0; epoch < 40; ++epoch) run_epoch("load", 30);
  });
  REQUIRE(status == 0);
  CHECK(names_in(folder / "").size() <= files::Workers::kMostFinished + 3);
  CHECK(ops_in(folder / "") == std::map<std::string, int>{{"main", 1}, {"load", 40 * 2 * 30}});
  CHECK(bytes_in_folder(folder / "") < 100'000);
}

TEST_CASE("keep bounds a process together with its workers, and spares the first that crashed") {
  constexpr uint64_t kKeep = 512 << 10;
  constexpr uint64_t kTwoSlotsEach = uint64_t{2} * 2 * recording::kMinSlotSize + 512;
  const int ops_before_workers = GENERATE(1, 100'000);
  const ScratchFolder folder;
  const int status = run_process([&] {
    enable_simple_trace({.output = folder / "run.trace", .keep = "512KB"});
    run_ops("early", ops_before_workers);
    must(run_process([] { run_op("fatal", [] { (void)raise(SIGKILL); }); }) == -SIGKILL);
    for (int epoch = 0; epoch < 12; ++epoch) {
      run_epoch("load" + std::to_string(epoch), 8000);
      must(bytes_in_folder(folder / "") <= kKeep + 2 * kTwoSlotsEach);
      run_ops("train", 8000);
    }
    run_op("last");
  });
  REQUIRE(status == 0);
  CHECK(bytes_in_folder(folder / "") <= kKeep);
  CHECK(bytes_in_folder(folder / "") > kKeep / 2);
  const auto ops = ops_in(folder / "");
  CHECK((ops.contains("fatal") && ops.contains("load11") && ops.contains("last")));
  CHECK_FALSE((ops.contains("load0") || ops.contains("early")));

  // What the main file has kept through shrinking is its newest ops, without a gap.
  recording::Reader reader(folder / "run.trace");
  std::optional<uint64_t> next;
  size_t gaps = 0;
  while (const recording::ReadEvent* event = reader.next()) {
    if (event->kind != recording::ReadEvent::Kind::CallInto) continue;
    gaps += next.value_or(event->call->index) != event->call->index ? 1 : 0;
    next = event->call->index + 1;
  }
  CHECK((gaps == 0 && next == ops_before_workers + 12 * 8000 + 1));
}

TEST_CASE("the workers of a parent that runs no op are a run, and old runs of them are deleted") {
  const ScratchFolder folder;
  for (int run = 0; run < 10; ++run) {
    const int status = run_process([&] {
      enable_simple_trace({.output = folder / "run.trace"});
      for (int i = 0; i < 2; ++i)
        must(run_process([&] { run_op("run" + std::to_string(run)); }) == 0);
    });
    REQUIRE(status == 0);
  }
  CHECK(ops_in(folder / "") == std::map<std::string, int>{{"run9", 2}});
  CHECK(names_in(folder / "").size() == 10);
}

}  // namespace simple_trace
