#include "analysis/errors/errors.h"

#include <memory>

#include "analysis/errors/deaths.h"
#include "analysis/errors/report.h"
#include "base/text.h"
#include "evidence/offers.h"

namespace simple_trace::analysis {
namespace {

constexpr size_t kMostWorkersKept = 256;
constexpr size_t kMostErrors = 20;

DumpRequest request_for_error(const Ending& ending, const std::vector<const Failure*>& sources) {
  DumpRequest request;
  if (!sources.empty()) {
    const Failure* failure = sources.front();
    // The message of an op that the net caught is known only from the exception.
    request = {.clue = failure->clue, .errors = {std::string(first_line(ending.message))}};
    if (!failure->innermost.error.empty()) request.errors.push_back(failure->innermost.error);
    if (sources.size() > 1)
      request.doubt = "earlier calls raised the same error; this is the latest";
  } else if (auto offered = evidence::offered_for(ending)) {
    request = *std::move(offered);
  }
  request.is_last = ending.reach == Ending::Reach::Process;
  return request;
}

class Errors final : public Analysis {
 public:
  void call_into(const Call& call) override {
    log_->begin(call);
    last_.begin(call);
  }
  void step_out(const Call& call) override {
    const uint64_t raised_before = log_->times_raised;
    log_->end(call, call.failed(), evidence());
    if (log_->times_raised != raised_before && evidence() != nullptr && process::is_helper()) {
      const Failure& failure = log_->raised.front();
      if (failure.clue.op != nullptr) evidence::offer(failure.clue, failure.innermost.error);
    }
    last_.end(call);
  }

  void note_ending(const Ending& ending) override {
    using enum Ending::Reach;
    // If the program obeys sys.exit(), the same exception comes again.
    if (ending.was_raised_by_tracer() || ending.is_interrupt() || ending.reach == Exit) return;
    const bool is_child = process::is_helper();
    const Failure* failure = source_of(ending, log_->raised);
    // The advice to use `sync` has been printed already.
    Finding finding =
        exception_finding(ending, failure, log_->raised, {.synced = true, .is_child = is_child});
    finding.certain = ending.reach == Task || (ending.reach == Process && !is_child);
    if (evidence() != nullptr)
      finding.dump = request_for_error(ending, sources_of(ending, log_->raised));
    found(std::move(finding));
  }

  recording::WantsValues begin_recording(const recording::Reader& /*reader*/,
                                         const recording::Fate& fate) override {
    fate_ = fate;
    return [](const Op& /*op*/) { return false; };  // those of a failure come regardless
  }

  void finish() override {
    std::vector<Finding> findings = explain_deaths(std::exchange(ends_, {}), kMostErrors + 1);
    if (findings.size() > kMostErrors) {
      findings.resize(kMostErrors);
      note_findings_left_out("error");
    }
    for (Finding& finding : findings) found(std::move(finding));
  }

  [[nodiscard]] bool merges() const override { return true; }

 private:
  void absorb(Analysis& part) override {
    for (RecordedEnd& end : static_cast<Errors&>(part).ends_) {
      const bool is_needed = end.fate.died() || !end.endings.empty() || !end.fate.is_helper;
      // A worker's op may have failed for its parent.
      if (is_needed || (!end.raised.empty() && workers_kept_++ < kMostWorkersKept))
        ends_.push_back(std::move(end));
    }
  }

  void cut_off(const Call& call, bool never_returned) override { log_->end(call, never_returned); }

  void recording_ended(const recording::Reader& reader) override {
    if (!reader.details().endings && reader.start_ns()) {
      account().skip("error",
                     "an older release made the recording, which holds only the errors that ops "
                     "raised");
    }
    if (reader.has_dropped_endings())
      account().skip("error", "only the latest exceptions of a recording are looked at");
    if (reader.has_stopped()) fate_ = {};  // its last call says nothing about how it ended
    ends_.push_back({fate_, reader.path(), reader.details(), std::move(log_->raised),
                     std::move(log_->unfinished), last_, reader.endings()});
  }

  std::unique_ptr<FailureLog> log_ = std::make_unique<FailureLog>();
  flow::LastCall last_;
  recording::Fate fate_;
  std::vector<RecordedEnd> ends_;
  size_t workers_kept_ = 0;
};

}  // namespace

constexpr Kind kErrors{.name = "error",
                       .title = "search for errors",
                       .needs = {.start_times = true, .explanations = true, .crashes = true},
                       .make = make<Errors>,
                       .is_rule = true};

}  // namespace simple_trace::analysis
