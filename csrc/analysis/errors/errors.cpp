#include "analysis/errors/errors.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <memory>

#include "analysis/errors/report.h"
#include "base/text.h"
#include "event/rank_list.h"

namespace simple_trace::analysis {
namespace {

using recording::Fate;

constexpr size_t kMostWorkersKept = 256;
constexpr size_t kMostErrors = 20;

// The finding about it is the NaN search's.
bool was_raised_by_tracer(const Ending& ending) {
  return ending.type == "NonFiniteError";
}

// Whether the exception is the one that this op raised, or was made from it.
bool came_from(const Ending& ending, const Failure& failure) {
  const Call& call = failure.innermost;
  if (call.time_ns > ending.raising.time_ns) return false;
  if (!call.error.empty()) {
    // A long message may have lost its middle.
    const std::string_view start = prefix(call.error, 200);
    return ending.message.find(start) != std::string::npos ||
           ending.causes.find(start) != std::string::npos;
  }
  const Site& site = *call.where.site;
  const Where& raising = ending.raising.where;
  const bool is_there = site.file == raising.site->file && site.line == raising.site->line;
  return call.thread.pid == ending.raising.thread.pid && !failure.went_on &&
         (is_there || (call.where.phase == Phase::Backward && raising.phase == Phase::Backward));
}

const Failure* source_among(const std::deque<Failure>& raised, const Ending& ending) {
  const auto found =
      std::ranges::find_if(raised, [&](const Failure& one) { return came_from(ending, one); });
  return found != raised.end() ? &*found : nullptr;
}

// What one recording says about its end.
struct RecordedEnd {
  Fate fate;
  std::filesystem::path path;
  bool synced = false;
  std::deque<Failure> raised;
  std::vector<Failure> unfinished;
  flow::LastCall last;
  std::deque<Ending> endings;

  // The op that the process was in when it died, or that raised with no op after it.
  [[nodiscard]] const Failure* last_failure() const {
    const Call* call = last.call();
    const int32_t tid = fate.kind == Fate::Kind::Crashed ? fate.thread.tid
                        : call != nullptr                ? call->thread.tid
                                                         : 0;
    const auto running = std::ranges::find(
        unfinished, tid, [](const Failure& failure) { return failure.innermost.thread.tid; });
    if (running != unfinished.end()) return &*running;
    // An op's work may crash on a thread of its pool.
    if (!unfinished.empty() && fate.kind != Fate::Kind::Exited) return &unfinished.back();
    return !raised.empty() && !raised.front().went_on ? &raised.front() : nullptr;
  }

  [[nodiscard]] bool was_in_collective() const {
    return last.call() != nullptr && last.call()->op->is(Op::kCollective);
  }
};

// One process's end. In a job, most are the result of another's.
struct Death {
  enum class Order : uint8_t { OwnFault, WhileWaiting, Stopped };

  Finding finding;
  Order order;
  int64_t time_ns;
  ThreadId thread;
  std::string message;  // of the exception
  std::string brief;    // completes "rank 3 ..."

  [[nodiscard]] bool follows_from(const Death& earlier) const {
    if (thread.pid == earlier.thread.pid && thread.rank == earlier.thread.rank)
      return message == earlier.message && brief == earlier.brief;
    const std::string_view reason = first_line(earlier.message);
    return earlier.finding.certain &&
           (order != Order::OwnFault ||
            (!reason.empty() && message.find(reason) != std::string::npos));
  }
};

class Errors final : public Analysis {
 public:
  void call_into(const Call& call) override {
    log_->begin(call);
    last_.begin(call);
  }
  void step_out(const Call& call) override {
    log_->end(call, call.failed());
    last_.end(call);
  }

  void note_ending(const Ending& ending) override {
    if (was_raised_by_tracer(ending) || ending.is_interrupt() ||
        ending.reach == Ending::Reach::Exit)
      return;
    const Failure* failure = source_among(log_->raised, ending);
    Finding finding = exception_finding(ending, failure, /*synced=*/true);  // it has been advised
    finding.certain = ending.reach != Ending::Reach::Block;
    found(std::move(finding));
  }

  recording::WantsValues begin_recording(const recording::Reader& /*reader*/,
                                         const Fate& fate) override {
    fate_ = fate;
    return [](const Op& /*op*/) { return false; };  // those of a failure come regardless
  }

  void finish() override {
    std::vector<Death> deaths;
    for (const RecordedEnd& end : ends_) add_deaths(end, deaths);
    ends_.clear();
    std::ranges::stable_sort(deaths, {}, [](const Death& death) {
      return std::tuple(!death.finding.certain, death.order, death.time_ns);
    });
    for (size_t shown = 0; !deaths.empty() && shown < kMostErrors; ++shown) {
      Death first = std::move(deaths.front());
      deaths.erase(deaths.begin());
      add_followers(first, deaths);
      first.finding.is_consequence = first.order != Death::Order::OwnFault;
      found(std::move(first.finding));
    }
  }

 private:
  void cut_off(const Call& call, bool never_returned) override { log_->end(call, never_returned); }

  void recording_ended(const recording::Reader& reader) override {
    if (!reader.details().endings && reader.start_ns()) {
      could_not_check({"error",
                       "an older release made the recording, which holds only the errors "
                       "that ops raised"});
    }
    const bool may_have_failed_for_parent =
        !log_->raised.empty() && ends_.size() < kMostWorkersKept;
    if (fate_.died() || !reader.endings().empty() || may_have_failed_for_parent ||
        !fate_.is_helper) {
      ends_.push_back({fate_, reader.path(), reader.details().sync, std::move(log_->raised),
                       std::move(log_->unfinished), last_, reader.endings()});
      says_how_it_ended_ &= reader.details().endings;
    }
    log_ = std::make_unique<FailureLog>();
    last_ = {};
  }

  void add_deaths(const RecordedEnd& end, std::vector<Death>& deaths) const {
    bool is_explained = false;
    for (const Ending& ending : end.endings) {
      const Call* last = end.last.call();
      const bool is_last = &ending == &end.endings.back() &&
                           (last == nullptr || last->time_ns <= ending.raising.time_ns);
      const bool was_fatal =
          ending.reach == Ending::Reach::Process ||
          (is_last && end.fate.exited_with_error() && ending.reach != Ending::Reach::Task);
      // A test that failed makes pytest exit with an error too.
      is_explained |=
          was_fatal || (ending.reach == Ending::Reach::Task && end.fate.exited_with_error());
      if (was_raised_by_tracer(ending) || (ending.reach == Ending::Reach::Exit && !was_fatal))
        continue;
      deaths.push_back(death_by(ending, end));
      deaths.back().finding.certain = was_fatal || ending.reach == Ending::Reach::Task;
    }
    if (is_explained) return;
    if (auto death = death_without_exception(end)) deaths.push_back(std::move(*death));
  }

  [[nodiscard]] Death death_by(const Ending& ending, const RecordedEnd& end) const {
    const RecordedEnd* source = &end;
    const Failure* failure = source_among(end.raised, ending);
    // A DataLoader raises its worker's exception again.
    for (const RecordedEnd& worker : ends_) {
      if (failure != nullptr || !worker.fate.is_helper ||
          worker.fate.thread.rank != end.fate.thread.rank)
        continue;
      failure = source_among(worker.raised, ending);
      if (failure != nullptr) source = &worker;
    }
    Finding finding = exception_finding(ending, failure, source->synced);
    if (source != &end)
      finding.add("worker", fmt::format("process {}", failure->innermost.thread.pid));
    for (Finding::Mention& mention : finding.calls) {
      if (mention.call.op->name.text() != kRaiseOp) mention.recording = source->path;
    }
    const Where& where = ending.raising.where;
    const bool was_waiting =
        failure == nullptr && end.was_in_collective() &&
        (where.phase == Phase::Backward || where.site->line == end.last.call()->where.site->line);
    return {std::move(finding),
            ending.is_interrupt() ? Death::Order::Stopped
            : was_waiting         ? Death::Order::WhileWaiting
                                  : Death::Order::OwnFault,
            ending.raising.time_ns,
            ending.raising.thread,
            ending.message,
            "raised " + ending.type};
  }

  [[nodiscard]] std::optional<Death> death_without_exception(const RecordedEnd& end) const {
    const Fate& fate = end.fate;
    const Failure* failure = end.last_failure();
    // An old recording may say nothing but that its last op raised.
    const bool may_have_died = !says_how_it_ended_ && fate.kind == Fate::Kind::Untraced &&
                               failure != nullptr && failure->innermost.raised;
    // Healthy programs kill their workers.
    if (fate.is_helper ? fate.kind != Fate::Kind::Crashed : !fate.died() && !may_have_died)
      return std::nullopt;
    Finding finding = death_finding(fate, failure, end.last, end.synced);
    for (Finding::Mention& mention : finding.calls) mention.recording = end.path;
    // A correct program may choose any exit status.
    finding.certain = fate.died() && (fate.kind != Fate::Kind::Exited || failure != nullptr);
    const bool was_killed = fate.kind == Fate::Kind::Killed;
    return Death{std::move(finding),
                 was_killed                ? Death::Order::Stopped
                 : end.was_in_collective() ? Death::Order::WhileWaiting
                                           : Death::Order::OwnFault,
                 std::max(fate.alive_ns, end.last.latest_ns()),
                 fate.thread,
                 {},
                 was_killed ? "killed"
                 : fate.kind == Fate::Kind::Crashed
                     ? "crashed"
                     : fmt::format("exited with status {}", fate.number)};
  }

  // Moves the deaths that `first` explains into its finding.
  static void add_followers(Death& first, std::vector<Death>& deaths) {
    std::map<std::string, std::vector<int>> ranks;
    std::erase_if(deaths, [&](const Death& death) {
      if (!death.follows_from(first)) return false;
      if (death.thread.rank != process::kNoRank && death.thread.rank != first.thread.rank)
        ranks[death.brief].push_back(death.thread.rank);
      return true;
    });
    for (auto& [brief, those] : ranks) {
      std::ranges::sort(those);
      first.finding.add("also", fmt::format("{}: {}", ranks_text(those), brief));
    }
  }

  std::unique_ptr<FailureLog> log_ = std::make_unique<FailureLog>();
  flow::LastCall last_;
  Fate fate_;
  std::vector<RecordedEnd> ends_;
  bool says_how_it_ended_ = true;
};

}  // namespace

constexpr Kind kErrors{.name = "error",
                       .title = "search for errors",
                       .needs = {.start_times = true, .explanations = true},
                       .make = make<Errors>,
                       .is_rule = true};

}  // namespace simple_trace::analysis
