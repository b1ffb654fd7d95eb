// What restarts, ranks and other hosts do to the files in one folder.

#include "recording/files/earlier_runs.h"

#include <fcntl.h>

#include <random>

#include "catch.h"
#include "pretend_program.h"
#include "recording/files/writer_info.h"
#include "scratch_folder.h"
#include "session/destination.h"

namespace simple_trace {
namespace {

namespace fs = std::filesystem;
using files::WriterInfo;
using recording::Job;

enum class Outcome : uint8_t { Well, Killed, Error };

void end_as(Outcome exception) {
  if (exception == Outcome::Killed) (void)raise(SIGKILL);
  if (exception == Outcome::Well) return;
  disable_simple_trace();  // as when an exception leaves a block
  exit_at_once(1);
  _exit(1);
}

void run_once(const std::string& output, const std::string& op, Outcome exception = Outcome::Well,
              int rank = 0, int ranks = 1) {
  const int status = run_process([&] {
    set_rank_variables(rank, ranks);
    enable_simple_trace({.output = output});
    run_op(op);
    end_as(exception);
  });
  REQUIRE(status == (exception == Outcome::Well ? 0 : exception == Outcome::Error ? 1 : -SIGKILL));
}

bool any_note(const Job& job, const std::string& part) {
  return std::ranges::any_of(job.notes_to_print(),
                             [&](const auto& note) { return contains(note, part); });
}

void edit_writer(const std::string& path, const std::function<void(WriterInfo&)>& edit) {
  OwnFile file(path, O_RDWR);
  WriterInfo writer = read_writer(file, files::InfoPlace::InHeader).value();
  edit(writer);
  write_writer(file, files::InfoPlace::InHeader, writer);
}

}  // namespace

TEST_CASE("restarts keep the first failure, the run before, and failures before clean runs") {
  std::mt19937 random(GENERATE(1, 2, 3));
  const ScratchFolder folder;
  std::vector<std::string> failed;
  std::set<std::string> clean;
  for (int run = 0; run < 25; ++run) {
    const std::string op = "run" + std::to_string(run);
    const std::string before = "run" + std::to_string(run - 1);
    const auto exception = static_cast<Outcome>(random() % 5 < 3 ? 0 : 1 + random() % 2);
    run_once(folder / "run.trace", op, exception);
    const auto kept = ops_kept_in(folder / "");
    CAPTURE(run);
    CHECK(ops_in(folder / "run.trace").contains(op));
    CHECK((run == 0 || ops_in(folder / "run.trace.old").contains(before)));
    CHECK((failed.empty() || kept.contains(failed.front())));
    CHECK(kept.size() <= files::kEarlierRunsKept + 2);
    CHECK(kept.size() > std::min<size_t>(run, files::kEarlierRunsKept));
    const auto is_kept = [&](const std::string& name) { return kept.contains(name); };
    const bool keeps_older_clean = std::ranges::any_of(
        clean, [&](const std::string& name) { return name != before && is_kept(name); });
    CHECK((!keeps_older_clean || std::ranges::all_of(failed, is_kept)));
    exception == Outcome::Well ? (void)clean.insert(op) : failed.push_back(op);
  }
  REQUIRE(failed.size() > files::kEarlierRunsKept + 1);
}

TEST_CASE("the crash that began a crash loop is kept too, and the folder names it") {
  const ScratchFolder folder;
  run_once(folder / "run.trace", "typo", Outcome::Error);
  run_once(folder / "run.trace", "fine");
  run_once(folder / "run.trace", "cause", Outcome::Killed);
  for (int i = 0; i < 12; ++i) run_once(folder / "run.trace", "effect", Outcome::Error);
  run_once(folder / "run.trace", "mended");
  const auto kept = ops_kept_in(folder / "");
  CHECK(kept ==
        std::multiset<std::string>{"typo", "cause", "effect", "effect", "effect", "mended"});
  CHECK(ops_in(folder / "").contains("mended"));
  const Job job = Job::at(folder / "");
  CHECK(any_note(job, "an earlier run crashed"));
  CHECK(any_note(job, "an earlier run exited with status 1"));
  CHECK_FALSE(any_note(job, "this run"));
}

TEST_CASE("a text trace's first crash is kept as a recording's is") {
  const ScratchFolder folder;
  run_once(folder / "run.txt", "cause", Outcome::Killed);
  for (int i = 0; i < 12; ++i) run_once(folder / "run.txt", "later");
  const auto names = names_in(folder / "");
  CHECK(names.size() == files::kEarlierRunsKept + 2);
  CHECK(std::ranges::any_of(
      names, [&](const auto& name) { return contains(read_lines(folder / name)[0], "cause"); }));
}

TEST_CASE("copies, and other outputs with similar names, are never deleted") {
  const ScratchFolder folder;
  run_once(folder / "run.1.trace", "experiment");
  run_once(folder / "run.trace", "saved");
  fs::copy_file(folder / "run.trace", folder / "run.2.trace");
  for (int i = 0; i < 12; ++i) run_once(folder / "run.trace", "later");
  CHECK(ops_in(folder / "run.1.trace").contains("experiment"));
  CHECK(ops_in(folder / "run.2.trace").contains("saved"));
}

TEST_CASE("a copy of a live recording does not pass for a crash") {
  const ScratchFolder folder;
  REQUIRE(run_process([&] {
            enable_simple_trace({.output = folder / "run.trace"});
            run_op("healthy");
            fs::copy_file(folder / "run.trace", folder / "backup.trace");
            const std::lock_guard lock(process::mutex());
            Destination::named(folder / "run.trace")->open_file()->save_copy();
          }) == 0);
  for (int i = 0; i < 8; ++i) run_once(folder / "run.trace", "later");
  REQUIRE(ops_kept_in(folder / "").count("healthy") == 2);
  CHECK_FALSE(any_note(Job::at(folder / ""), "crashed"));
  fs::rename(folder / "nan-run.trace", folder / "hidden");
  CHECK(any_note(Job::at(folder / ""), "had not ended when this file was copied"));
  fs::rename(folder / "hidden", folder / "nan-run.trace");
  fs::remove(folder / "backup.trace");
  CHECK_FALSE(any_note(Job::at(folder / ""), "an earlier run"));
}

TEST_CASE("a recording in format 1 is kept as one that may have crashed") {
  const ScratchFolder folder;
  fs::copy_file(SIMPLE_TRACE_FIXTURES "/version1.trace", folder / "run.trace");
  const auto then = ops_in(folder / "");
  for (int i = 0; i < 12; ++i) run_once(folder / "run.trace", "later", Outcome::Killed);
  CHECK(ops_kept_in(folder / "").contains(then.begin()->first));
  CHECK(ops_in(folder / "").contains("later"));
}

TEST_CASE("all ranks of a run are kept or deleted together, and never mixed with another's") {
  const ScratchFolder folder;
  for (int run = 0; run < 10; ++run) {
    for (int rank = 0; rank < 3; ++rank) {
      run_once(folder / "run.trace", "run" + std::to_string(run),
               run == 1 && rank == 2 ? Outcome::Killed : Outcome::Well, rank, 3);
    }
  }
  const auto kept = ops_kept_in(folder / "");
  CHECK(kept.count("run1") == 3);
  CHECK(kept.size() == 3 * (files::kEarlierRunsKept + 2));
  CHECK(ops_in(folder / "") == std::map<std::string, int>{{"run9", 3}});

  for (const int rank : {0, 2}) run_once(folder / "run.trace", "last", Outcome::Well, rank, 3);
  CHECK(ops_in(folder / "") == std::map<std::string, int>{{"last", 2}});
  CHECK(any_note(Job::at(folder / ""), "the recording of rank 1 is missing"));
  const std::vector globbed{folder / "run.rank0.trace", folder / "run.rank1.trace"};
  CHECK(Job::at(globbed).missing_ranks == std::vector{2});
}

TEST_CASE("more ranks than are merged at once are all read") {
  const ScratchFolder folder;
  constexpr int kRanks = recording::Reader::kMostMerged + 5;
  for (int rank = 0; rank < kRanks; ++rank)
    run_once(folder / "run.trace", "op", Outcome::Well, rank, kRanks);
  CHECK(ops_in(folder / "") == std::map<std::string, int>{{"op", kRanks}});
}

TEST_CASE("a living process keeps its file, although it has read it and closed its descriptors") {
  const ScratchFolder folder;
  const int hung = start_process([&] {
    enable_simple_trace({.output = folder / "run.trace"});
    run_op("hung");
    ops_in(folder / "run.trace");
    closefrom(3);
    (void)raise(SIGSTOP);
  });
  waitpid(hung, nullptr, WUNTRACED);
  for (int i = 0; i < 12; ++i) run_once(folder / "run.trace", "later", Outcome::Killed);
  CHECK(ops_in(folder / "run.trace").contains("hung"));
  CHECK(names_in(folder / "").size() <= files::kEarlierRunsKept + 3);
  CHECK(any_note(Job::at(folder / ""), "an earlier run is still running, or hangs"));
  kill(hung, SIGKILL);
  wait_for(hung);
}

TEST_CASE("a file is left alone while another host may be writing it") {
  const ScratchFolder folder;
  const std::string path = folder / "run.trace";
  run_once(path, "there", Outcome::Killed);
  edit_writer(path, [](WriterInfo& writer) {
    ++writer.boot;
    writer.host = {'n', 'o', 'd', 'e', '7'};
  });
  SECTION("recently") {
    run_once(path, "here");
    CHECK(ops_in(path).contains("there"));
    CHECK(ops_in(folder / "").contains("here"));
    CHECK(any_note(Job::at(folder / ""), "has not ended on 'node7'"));
  }
  SECTION("but not after a day of silence, or once it has exited") {
    if (GENERATE(false, true)) {
      fs::last_write_time(path, fs::last_write_time(path) - std::chrono::hours(25));
    } else {
      edit_writer(path, [](WriterInfo& writer) { writer.state = WriterInfo::State::Exited; });
    }
    run_once(path, "here");
    CHECK(ops_in(path + ".old").contains("there"));
  }
  CHECK(files::locks_span_hosts("nfs4", "rw,vers=4.2,local_lock=none"));
  CHECK(files::locks_span_hosts("lustre", "rw,flock,lazystatfs"));
  CHECK_FALSE(files::locks_span_hosts("nfs", "rw,nolock,local_lock=all"));
  CHECK_FALSE(files::locks_span_hosts("lustre", "rw,localflock"));
  CHECK_FALSE(files::locks_span_hosts("fuse.s3fs", "rw"));
}

TEST_CASE("processes that start together each get a file, and the earlier run's is kept") {
  for (int trial = 0; trial < 10; ++trial) {
    const ScratchFolder folder;
    run_once(folder / "run.trace", "earlier", Outcome::Killed);
    std::vector<int> pids(4);
    std::ranges::generate(pids, [&] {
      return start_process([&] {
        enable_simple_trace({.output = folder / "run.trace"});
        (void)raise(SIGSTOP);
        run_ops("task", 200);
      });
    });
    for (const int pid : pids) waitpid(pid, nullptr, WUNTRACED);
    for (const int pid : pids) kill(pid, SIGCONT);
    for (const int pid : pids) REQUIRE(wait_for(pid) == 0);
    CHECK(ops_kept_in(folder / "").count("earlier") == 1);
    CHECK(ops_kept_in(folder / "").count("task") == 4);
  }
}

TEST_CASE(
    "a process whose file was set aside while it was switched off does not write into the new") {
  const ScratchFolder folder;
  const Options options{.output = folder / "run.trace"};
  const int notebook = start_process([&] {
    for (const char* op : {"first", "again"}) {
      enable_simple_trace(options);
      run_op(op);
      disable_simple_trace();
      if (op[0] == 'f') (void)raise(SIGSTOP);
    }
  });
  waitpid(notebook, nullptr, WUNTRACED);
  run_once(options.output, "script");
  kill(notebook, SIGCONT);
  REQUIRE(wait_for(notebook) == 0);
  CHECK(ops_in(options.output) == std::map<std::string, int>{{"again", 1}});
  CHECK(ops_kept_in(folder / "") == std::multiset<std::string>{"first", "script", "again"});
}

TEST_CASE("a launcher that has a rank and runs ops gives the rank's name up to the real one") {
  const ScratchFolder folder;
  CHECK(run_process([&] {
          set_rank_variables(0, 2);
          enable_simple_trace({.output = folder / "run.trace"});
          run_op("launcher");
          for (const int rank : {0, 1}) {
            must(run_process([&] {
                   run_op("before");
                   join_job(rank, 2);
                   run_op("after");
                 }) == 0);
          }
          run_op("launcher");
        }) == 0);
  for (const char* name : {"run.rank0.trace", "run.rank1.trace"})
    CHECK(ops_in(folder / name) == std::map<std::string, int>{{"before", 1}, {"after", 1}});
  const Job job = Job::at(folder / "");
  CHECK((job.mains().size() == 2 && job.members.size() == 3 && job.notes_to_print().empty()));
  CHECK(ops_in(folder / "").at("launcher") == 2);
}

TEST_CASE("a launcher's variables give a rank only to one of several tasks") {
  using Variables = std::vector<std::pair<const char*, const char*>>;
  const auto rank_with = [](const Variables& variables) {
    return run_process([&] {
             clearenv();
             for (const auto& [name, value] : variables) setenv(name, value, 1);
             _exit(process::rank() + 1);
           }) -
           1;
  };
  const Variables step{{"SLURM_PROCID", "2"}, {"SLURM_NTASKS", "8"}, {"SLURM_STEP_ID", "0"}};
  const auto in_step = [&](Variables more) {
    more.insert(more.begin(), step.begin(), step.end());
    return more;
  };
  CHECK(rank_with({{"OMPI_COMM_WORLD_RANK", "3"}, {"OMPI_COMM_WORLD_SIZE", "4"}}) == 3);
  CHECK(rank_with({{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}}) == 0);
  CHECK(rank_with(step) == 2);
  CHECK(rank_with(in_step({{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "8"}})) == 0);
  CHECK(rank_with(in_step({{"RANK", "17"}, {"WORLD_SIZE", "64"}})) == 17);
  // One task of a larger job, salloc's shell, sbatch's script, and an MPI job of one.
  CHECK(rank_with(in_step({{"SLURM_PROCID", "0"}, {"SLURM_STEP_NUM_TASKS", "1"}})) == -1);
  CHECK(rank_with(in_step({{"SLURM_PROCID", "0"}, {"SLURM_STEP_ID", "4294967290"}})) == -1);
  CHECK(rank_with({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "8"}}) == -1);
  CHECK(rank_with(in_step({{"OMPI_COMM_WORLD_RANK", "0"}, {"OMPI_COMM_WORLD_SIZE", "1"}})) == -1);
}

}  // namespace simple_trace
