#pragma once

#include <memory>
#include <string_view>

#include "session/session_stack.h"

// The on/off state behind the public switches.
namespace simple_trace {

// The sessions that the calling thread reports to. See SessionStack::for_thread().
Sessions active_sessions();
// Those of the threads which have no guard of their own.
Sessions process_wide_sessions();
bool traces_any_thread();

// What a TraceGuard does at its start and its end. The first throws as enable() does.
uint64_t begin_guard(const Settings& options);
void end_guard(uint64_t id);
// A paused guard counts for nothing, but its session keeps what it knows. It resumes as the newest.
void pause_guard(uint64_t id);
void resume_guard(uint64_t id);
// See session/tasks.h.
void set_guard_is_for_other_task(uint64_t id, bool is_for_other);
// Null if the guard has ended.
std::shared_ptr<Session> session_of_guard(uint64_t id);

// Call it when the step or the rank has changed. See Session::is_idle.
void update_idle_sessions();

// See Session::flush().
void flush_active_sessions();
void flush_all_sessions();

// `stack` is what the exception's traceback says. This fills in `exception.raising`. It tells the
// session of `guard`, or with 0 all those of the thread.
void note_exception(ExceptionEvent exception, const PythonStack& stack, uint64_t guard);
// See Consumer::start_afresh().
void start_afresh();

// Call it when the process is about to exit normally.
void finish_tracing();
// For an exit that runs no handlers, such as a forked worker's.
void exit_at_once(int status);

// The process has joined a process group.
void join_job(int rank, int ranks);

// Ends a session because of a failure inside the tracer, with one message however many threads
// report it.
void stop_after_failure(Session& session, std::string_view reason);

// Reads SIMPLE_TRACE and IPEX_SIMPLE_TRACE, until it has once succeeded. Returns the options to
// enable, if any, and prints any help. Throws std::invalid_argument for a mistake.
std::optional<Settings> options_from_environment();
// The same as enable_simple_trace().
void enable(const Settings& options);
// Both of those, for a program without Python. A mistake ends the process.
void obey_environment();

inline constexpr int kStatusOfBadOption = 2;

}  // namespace simple_trace
