#include "base/text.h"
#include "check/rule.h"
#include "dump/offers.h"
#include "rules/error/report.h"

namespace simple_trace::rules {

constexpr std::string_view kErrorPage = R"page(## error

An exception, a crash or a kill ended the program.

The finding names the op that failed, with its inputs, line, module and step. For an error in the
backward pass it adds the forward lines behind it, which a traceback lacks, and for DDP's error
about unused parameters it adds their names. An uncaught exception, a fatal signal and a kill are
certain. An exception that ended only a thread or a child process is a hint. Kills, and crashes
outside an op, need a recording. The details are in docs/findings.md.

### Faulty

```python
import torch

layer = torch.nn.Linear(4, 4)
inputs = torch.ones(2, 4)
hidden = layer(inputs).relu()
hidden += inputs  # overwrites the result that relu saved for the backward pass
hidden.sum().backward()
```

### Corrected

```diff
-hidden += inputs  # overwrites the result that relu saved for the backward pass
+hidden = hidden + inputs
```

### When it may be wrong

A program that you stop on purpose, with Ctrl-C or a signal, is reported too. An exception that the
program catches is not, unless the process then exits with an error, dies or hangs. Errors that
autograd raises outside any op are explained only in Python programs.
)page";

namespace error {
namespace {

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

class Error final : public Rule {
 public:
  explicit Error(const Context& context) : Rule(context) {
    subscribe(events().exception_raised, &Error::explain);
    if (run().dump_store != nullptr && process::is_helper())
      subscribe(events().call_ended, &Error::offer_to_parent);
  }

  void check_job(const model::Job& job, Report& /*report*/) override {
    for (const model::Process& process : job.processes) {
      if (!process.details.exceptions && process.last.call() != nullptr) {
        run().coverage.skip(
            context().name,
            "an older release made the recording, which holds only the errors that ops raised");
      }
      if (process.has_dropped_exceptions)
        run().coverage.skip(context().name,
                            "only the latest exceptions of a recording are looked at");
    }
    std::vector<Finding> findings = explain_deaths(job.processes, kMostErrors + 1);
    if (findings.size() > kMostErrors) {
      findings.resize(kMostErrors);
      context().findings.note_left_out(context().name);
    }
    for (Finding& finding : findings) report_always(std::move(finding));
  }

 private:
  // A DataLoader raises its worker's exception again in the parent, which writes the dump.
  void offer_to_parent(const Call& /*call*/, model::Owner /*owner*/) {
    const model::FailureLog& log = run().process.failures;
    if (std::exchange(offered_, log.times_raised) == log.times_raised) return;
    const Failure& failure = log.raised.front();
    if (failure.handle.op != nullptr) dump::offer(failure.handle, failure.innermost.error);
  }

  void explain(const ExceptionEvent& exception) {
    using enum ExceptionEvent::Reach;
    // If the program obeys sys.exit(), the same exception comes again.
    if (exception.was_raised_by_tracer() || exception.is_interrupt() || exception.reach == Exit)
      return;
    const bool is_child = process::is_helper();
    const std::deque<Failure>& raised = run().process.failures.raised;
    const std::vector<const Failure*> sources = sources_of(exception, raised);
    // The advice to use `sync` has been printed already.
    Finding finding = exception_finding(exception, sources.empty() ? nullptr : sources.front(),
                                        raised, {.synced = true, .is_child = is_child});
    finding.certain = exception.reach == Task || (exception.reach == Process && !is_child);
    if (run().dump_store != nullptr) finding.dump = request_for_error(exception, sources);
    report_always(std::move(finding));
  }

  uint64_t offered_ = 0;
};

}  // namespace
}  // namespace error

extern constexpr RuleInfo kError{
    .name = "error",
    .page = kErrorPage,
    .needs = {.start_times = true, .explanations = true, .crashes = true},
    .make = make<error::Error>,
    .spans_cells = true};

}  // namespace simple_trace::rules
