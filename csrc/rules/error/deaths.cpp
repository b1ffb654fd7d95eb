#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <csignal>
#include <map>

#include "base/text.h"
#include "event/rank_list.h"
#include "rules/error/report.h"

namespace simple_trace::rules::error {
namespace {

using model::Process;
using recording::ProcessExit;

// One process's end. In a job, most are the result of another's.
struct Death {
  Finding finding;
  bool is_own_fault;  // it was neither stopped from outside nor waiting for another rank
  int64_t time_ns;
  ThreadId thread;
  std::string message;   // of the exception
  std::string brief;     // completes "rank 3: ..."
  bool is_hang = false;  // which another rule reports

  [[nodiscard]] const Site* site() const {
    return finding.calls.empty() ? nullptr : finding.calls.front().call.where.site;
  }

  [[nodiscard]] bool follows_from(const Death& earlier) const {
    if (thread.pid == earlier.thread.pid && thread.rank == earlier.thread.rank)
      return message == earlier.message && brief == earlier.brief && site() == earlier.site();
    // Ranks that fail alike may have other numbers in their messages.
    if (thread.rank != earlier.thread.rank && brief == earlier.brief && site() == earlier.site() &&
        finding.certain == earlier.finding.certain)
      return true;
    const std::string_view reason = first_line(earlier.message);
    const bool repeats = !reason.empty() && message.find(reason) != std::string::npos;
    return earlier.finding.certain && (!is_own_fault || repeats);
  }
};

bool ended_in_collective(const Process& process) {
  return process.last.call() != nullptr && process.last.call()->op->is(Op::kCollective);
}

// A backend raises when a peer has gone or does not come in time.
bool is_from_backend(const ExceptionEvent& exception) {
  return exception.type.starts_with("Dist") || exception.says("gloo/") || exception.says("NCCL");
}

// The op that the process was in when it died, or that raised with no op after it.
const Failure* last_failure(const Process& process) {
  const Call* call = process.last.call();
  const int32_t tid = process.exit.kind == ProcessExit::Kind::Crashed ? process.exit.thread.tid
                      : call != nullptr                               ? call->thread.tid
                                                                      : 0;
  const auto running =
      std::ranges::find(process.failures.unfinished, tid,
                        [](const Failure& failure) { return failure.innermost.thread.tid; });
  if (running != process.failures.unfinished.end()) return &*running;
  // An op's work may crash on a thread of its pool.
  if (!process.failures.unfinished.empty() && process.exit.kind != ProcessExit::Kind::Exited)
    return &process.failures.unfinished.back();
  return !process.failures.raised.empty() && !process.failures.raised.front().went_on
             ? &process.failures.raised.front()
             : nullptr;
}

void note_recording(Finding& finding, const Process& process) {
  for (Finding::Mention& mention : finding.calls) {
    if (mention.call.op->name.text() != kRaiseOp) mention.recording = process.path;
  }
}

Death death_by(const ExceptionEvent& exception, const Process& process,
               const std::vector<Process>& all) {
  const Process* source = &process;
  std::optional<Failure> failure;
  if (const auto own = sources_of(exception, process.failures.raised); !own.empty())
    failure = *own.front();
  // A DataLoader raises its worker's exception again. The worker has counted no steps.
  for (const Process& worker : all) {
    if (failure || !worker.exit.is_helper || worker.exit.thread.rank != process.exit.thread.rank)
      continue;
    if (const auto theirs = sources_of(exception, worker.failures.raised); !theirs.empty()) {
      source = &worker;
      failure = *theirs.front();
      failure->innermost.where.step = exception.raising.where.step;
    }
  }
  Finding finding =
      exception_finding(exception, failure ? &*failure : nullptr, process.failures.raised,
                        {.synced = source->details.sync, .is_child = process.exit.is_helper});
  if (source != &process)
    finding.add("worker", fmt::format("process {}", failure->innermost.thread.pid));
  note_recording(finding, *source);
  return {std::move(finding),        !exception.is_interrupt() && !is_from_backend(exception),
          exception.raising.time_ns, exception.raising.thread,
          exception.message,         "raised " + exception.type};
}

std::optional<Death> death_without_exception(const Process& process) {
  const ProcessExit& exit = process.exit;
  const Failure* failure = last_failure(process);
  // A recording that holds no exceptions may say nothing but that its last op raised.
  const bool may_have_died = !process.details.exceptions &&
                             exit.kind == ProcessExit::Kind::Untraced && failure != nullptr &&
                             failure->innermost.raised;
  // Healthy programs kill their workers.
  if (exit.is_helper ? exit.kind != ProcessExit::Kind::Crashed : !exit.died() && !may_have_died)
    return std::nullopt;
  Finding finding = death_finding(exit, failure, process.last, process.details.sync);
  note_recording(finding, process);
  // A correct program may choose any exit status.
  finding.certain = exit.died() && (exit.kind != ProcessExit::Kind::Exited || failure != nullptr);
  const bool was_killed = exit.kind == ProcessExit::Kind::Killed;
  if (process.has_timed_out()) {
    // A launcher kills the other ranks at once, which may be before their next heartbeat.
    return Death{.finding = std::move(finding),
                 .is_own_fault = false,
                 .time_ns = exit.alive_ns - model::kShortestHangNs,
                 .thread = exit.thread,
                 .message = {},
                 .brief = "timed out",
                 .is_hang = true};
  }
  // gloo aborts when a peer sends it more than it expects.
  const bool may_be_backends =
      process.was_aborted_by_watchdog() || (exit.number == SIGABRT && ended_in_collective(process));
  return Death{std::move(finding),
               !was_killed && !may_be_backends,
               was_killed && exit.alive_ns == 0 ? INT64_MAX
                                                : std::max(exit.alive_ns, process.last.latest_ns()),
               exit.thread,
               {},
               was_killed ? "killed"
               : exit.kind == ProcessExit::Kind::Crashed
                   ? "crashed"
                   : fmt::format("exited with status {}", exit.number)};
}

// A program may log an error and exit, skip a batch, or hang in a `finally` with the error on its
// way.
std::optional<Death> error_before_the_end(const Process& process) {
  constexpr int64_t kShortestSilenceNs = 1'000'000'000;
  const bool is_silent = process.exit.alive_ns - process.last.latest_ns() > kShortestSilenceNs &&
                         ended_in_collective(process) &&
                         process.exit.kind != ProcessExit::Kind::Exited &&
                         process.exit.kind != ProcessExit::Kind::Untraced;
  if (process.exit.is_helper || !(process.exit.died() || is_silent) ||
      process.last.call() == nullptr)
    return std::nullopt;
  const Failure* failure = raised_in_step(process.last.call()->where, process.failures.raised);
  if (failure == nullptr || !failure->went_on) return std::nullopt;
  Finding finding = earlier_error_finding(*failure, process.details.sync);
  note_recording(finding, process);
  const Call& call = failure->innermost;
  return Death{std::move(finding), true, call.time_ns, call.thread, call.error, "had an op raise"};
}

void add_deaths(const Process& process, const std::vector<Process>& all,
                std::vector<Death>& deaths) {
  using Reach = ExceptionEvent::Reach;
  // A parent may well have expected its child to fail.
  const bool was_survived =
      process.exit.is_helper && std::ranges::any_of(all, [](const Process& one) {
        return !one.exit.is_helper && !one.exit.died();
      });
  bool has_exception = false;
  bool is_explained = false;
  for (const ExceptionEvent& exception : process.exceptions) {
    const Call* last = process.last.call();
    const bool is_last = &exception == &process.exceptions.back() &&
                         (last == nullptr || last->time_ns <= exception.raising.time_ns);
    const bool was_fatal = exception.reach == Reach::Process ||
                           (is_last && process.exit.exited_with_error() &&
                            (exception.reach == Reach::Block || exception.reach == Reach::Exit));
    // A test that failed makes pytest exit with an error too.
    const bool accounts_for_end =
        was_fatal || (exception.reach == Reach::Task && process.exit.exited_with_error());
    has_exception |= accounts_for_end;
    is_explained |= accounts_for_end && !exception.is_interrupt() && !is_from_backend(exception);
    if (exception.was_raised_by_tracer() || (exception.reach == Reach::Exit && !was_fatal))
      continue;
    deaths.push_back(death_by(exception, process, all));
    deaths.back().finding.certain = (was_fatal && !was_survived) || exception.reach == Reach::Task;
  }
  if (auto earlier = is_explained ? std::nullopt : error_before_the_end(process))
    deaths.push_back(std::move(*earlier));
  if (auto death = has_exception ? std::nullopt : death_without_exception(process))
    deaths.push_back(std::move(*death));
}

// Moves the deaths that `first` explains into its finding.
void add_followers(Death& first, std::vector<Death>& deaths) {
  std::map<std::string, std::vector<int>> ranks;
  std::erase_if(deaths, [&](const Death& death) {
    if (!death.follows_from(first)) return false;
    if (death.thread.rank != process::kNoRank && death.thread.rank != first.thread.rank)
      ranks[death.brief].push_back(death.thread.rank);
    return true;
  });
  for (auto& [brief, those] : ranks) {
    std::ranges::sort(those);
    those.erase(std::ranges::unique(those).begin(), those.end());
    first.finding.add("also", fmt::format("{}: {}", ranks_text(those), brief));
  }
}

}  // namespace

std::vector<Finding> explain_deaths(const std::vector<Process>& processes, size_t most) {
  std::vector<Death> deaths;
  for (const Process& process : processes) add_deaths(process, processes, deaths);
  std::ranges::stable_sort(deaths, {}, [](const Death& death) {
    return std::tuple(!death.finding.certain, !death.is_own_fault, death.time_ns);
  });
  std::vector<Finding> findings;
  while (!deaths.empty() && findings.size() < most) {
    Death first = std::move(deaths.front());
    deaths.erase(deaths.begin());
    add_followers(first, deaths);
    first.finding.is_consequence = !first.is_own_fault;
    if (!first.is_hang) findings.push_back(std::move(first.finding));
  }
  return findings;
}

}  // namespace simple_trace::rules::error
