#pragma once

#include <memory>
#include <string_view>

#include "session/session.h"

// The on/off state behind the public switches.
namespace simple_trace {

// The session that the calling thread reports to, or null if it is not traced.
std::shared_ptr<Session> active_session();
// That of the threads which have no guard of their own.
std::shared_ptr<Session> process_wide_session();
bool traces_any_thread();

// What a TraceGuard does at its start and its end.
uint64_t begin_guard(const std::shared_ptr<Session>& session);
void end_guard(uint64_t id);
// Null if the guard has ended.
std::shared_ptr<Session> session_of_guard(uint64_t id);

// Call it when the step or the rank has changed. See Session::resting.
void rest_or_wake();

// See Session::flush().
void flush_active_session();
void flush_all_sessions();

// `stack` is what the exception's traceback says. This fills in `ending.raising`.
void note_ending(Ending ending, const PythonStack& stack);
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

// Obeys SIMPLE_TRACE and IPEX_SIMPLE_TRACE, the first time it is called. Returns the options to
// enable, if any. Help and mistakes are printed, not thrown.
std::optional<Settings> options_from_environment();
// The same as enable_simple_trace().
void enable(const Settings& options);
// Like enable(), but it prints any error instead of throwing it.
void enable_or_report(const Settings& options);

}  // namespace simple_trace
