#include "rules/error/errors.h"

#include <memory>

#include "base/text.h"
#include "dump/offers.h"
#include "rules/error/deaths.h"
#include "rules/error/report.h"

namespace simple_trace::analysis {
namespace {

constexpr size_t kMostWorkersKept = 256;
constexpr size_t kMostErrors = 20;

DumpRequest request_for_error(const ExceptionEvent& exception,
                              const std::vector<const Failure*>& sources) {
  DumpRequest request;
  if (!sources.empty()) {
    const Failure* failure = sources.front();
    // The message of an op that the RecordFunction observer caught is known only from the
    // exception.
    request = {.handle = failure->handle, .errors = {std::string(first_line(exception.message))}};
    if (!failure->innermost.error.empty()) request.errors.push_back(failure->innermost.error);
    if (sources.size() > 1)
      request.doubt = "earlier calls raised the same error; this is the latest";
  } else if (auto offered = dump::offered_for(exception)) {
    request = *std::move(offered);
  }
  request.is_last = exception.reach == ExceptionEvent::Reach::Process;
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
    log_->end(call, call.failed(), dump_store());
    if (log_->times_raised != raised_before && dump_store() != nullptr && process::is_helper()) {
      const Failure& failure = log_->raised.front();
      if (failure.handle.op != nullptr) dump::offer(failure.handle, failure.innermost.error);
    }
    last_.end(call);
  }

  void note_exception(const ExceptionEvent& exception) override {
    using enum ExceptionEvent::Reach;
    // If the program obeys sys.exit(), the same exception comes again.
    if (exception.was_raised_by_tracer() || exception.is_interrupt() || exception.reach == Exit)
      return;
    const bool is_child = process::is_helper();
    const Failure* failure = source_of(exception, log_->raised);
    // The advice to use `sync` has been printed already.
    Finding finding =
        exception_finding(exception, failure, log_->raised, {.synced = true, .is_child = is_child});
    finding.certain = exception.reach == Task || (exception.reach == Process && !is_child);
    if (dump_store() != nullptr)
      finding.dump = request_for_error(exception, sources_of(exception, log_->raised));
    found(std::move(finding));
  }

  recording::WantsValues begin_recording(const recording::Reader& /*reader*/,
                                         const recording::ProcessExit& exit) override {
    exit_ = exit;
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
      const bool is_needed = end.exit.died() || !end.exceptions.empty() || !end.exit.is_helper;
      // A worker's op may have failed for its parent.
      if (is_needed || (!end.raised.empty() && workers_kept_++ < kMostWorkersKept))
        ends_.push_back(std::move(end));
    }
  }

  void cut_off(const Call& call, bool never_returned) override { log_->end(call, never_returned); }

  void recording_ended(const recording::Reader& reader) override {
    if (!reader.details().exceptions && reader.start_ns()) {
      account().skip("error",
                     "an older release made the recording, which holds only the errors that ops "
                     "raised");
    }
    if (reader.has_dropped_exceptions())
      account().skip("error", "only the latest exceptions of a recording are looked at");
    if (reader.has_stopped()) exit_ = {};  // its last call says nothing about how it ended
    ends_.push_back({exit_, reader.path(), reader.details(), std::move(log_->raised),
                     std::move(log_->unfinished), last_, reader.exceptions()});
  }

  std::unique_ptr<FailureLog> log_ = std::make_unique<FailureLog>();
  model::LastCall last_;
  recording::ProcessExit exit_;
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
