#pragma once

#include <simple_trace/simple_trace.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <functional>
#include <map>
#include <set>

#include "base/clock.h"
#include "recording/read/job.h"
#include "recording/read/reader.h"
#include "session/switches.h"
#include "session/thread_state.h"

// Programs without torch, in real processes.
namespace simple_trace {

// Reports an op as the capture layer does.
inline void run_op(std::string_view name, const std::function<void()>& inside = [] {}) {
  const std::shared_ptr<ThreadSink> sink = ThreadState::current()->sink();
  if (!sink) return inside();
  try {
    Call call;
    const bool shown = sink->begin(Op::intern(Symbol(name), Symbol("CPU"), 0), call);
    call.time_ns = now_ns();
    if (shown) sink->call_into(call);
    inside();
    if (shown) sink->step_out(call);
    sink->end();
  } catch (const std::exception& failure) {
    stop_after_failure(sink->session(), failure.what());
  }
}

inline void run_ops(std::string_view name, int count) {
  for (int i = 0; i < count; ++i) run_op(name);
}

// Catch2 cannot report from a child, so a failed check there becomes its exit status.
inline void must(bool holds) {
  if (!holds) _exit(99);
}

inline int start_process(const std::function<void()>& program) {
  if (const int pid = fork(); pid != 0) return pid;
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  for (const int signal : {SIGSEGV, SIGBUS, SIGABRT}) (void)std::signal(signal, SIG_DFL);
  alarm(60);
  try {
    program();
  } catch (...) {
    _exit(98);
  }
  exit_at_once(0);
  _exit(0);
}

// Its exit status, or minus the signal that ended it.
inline int wait_for(int pid) {
  int status = 0;
  waitpid(pid, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

inline int run_process(const std::function<void()>& program) {
  return wait_for(start_process(program));
}

inline void set_rank_variables(int rank, int ranks) {
  setenv("RANK", std::to_string(rank).c_str(), 1);
  setenv("WORLD_SIZE", std::to_string(ranks).c_str(), 1);
}

// How often each op was called, in a recording or in a folder's newest run. Damage throws.
inline std::map<std::string, int> ops_in(const std::string& path) {
  recording::Reader reader(recording::Job::at(path).paths());
  std::map<std::string, int> counts;
  while (const recording::ReadEvent* event = reader.next()) {
    if (event->kind == recording::ReadEvent::Kind::CallInto)
      ++counts[std::string(event->call->op->name.text())];
  }
  if (!reader.warnings().empty()) throw std::runtime_error(reader.warnings().front());
  return counts;
}

inline std::set<std::string> names_in(const std::string& folder) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    names.insert(entry.path().filename());
  return names;
}

// The ops in any file of the folder, of whichever run.
inline std::multiset<std::string> ops_kept_in(const std::string& folder) {
  std::multiset<std::string> kept;
  for (const std::string& name : names_in(folder)) {
    for (const auto& [op, count] : ops_in(folder + name)) kept.insert(op);
  }
  return kept;
}

}  // namespace simple_trace
