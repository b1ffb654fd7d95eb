#pragma once

#include <memory>
#include <vector>

#include "analysis/ignored_lines.h"
#include "event/consumer.h"
#include "event/finding.h"
#include "recording/read/process_exit.h"
#include "recording/read/reader.h"
#include "report/json.h"
#include "report/report.h"

namespace simple_trace::analysis {

// Turns calls into findings. The same class serves live tracing, where it gets the calls of one
// process, and the command and the page, where it gets the recordings of one job. It is used by one
// thread at a time, and the calls already have all their statistics.
class Analysis {
 public:
  struct Setup {
    bool is_live = false;
    IgnoredLines ignored{};
    bool awaits_harm = true;                  // before it reports a NaN or Inf
    std::shared_ptr<DumpStore> dump_store{};  // with `dump=`
  };

  Analysis() = default;
  virtual ~Analysis() = default;
  Analysis(const Analysis&) = delete;
  Analysis& operator=(const Analysis&) = delete;

  virtual void set_up(const Setup& setup) { setup_ = setup; }
  virtual void call_into(const Call& /*call*/) {}
  virtual void step_out(const Call& /*call*/) {}
  virtual void note_training_event(const TrainingEvent& /*training event*/) {}
  // Decides whatever is still open, because this may be the end. In live tracing more calls can
  // follow.
  virtual void finish() {}

  // These three are called only in live tracing. A reader holds a recording's endings.
  virtual void note_exception(const ExceptionEvent& /*ending*/) {}
  // See Consumer::start_afresh().
  virtual void start_afresh() {}
  // A finding was raised. If the program goes on, it expects the next such fault to be raised too.
  virtual void note_raised() {}

  // The subcommand's output. `all` is whether --all was given.
  [[nodiscard]] virtual std::string text(const Report& report, bool all) const;
  [[nodiscard]] virtual Json json(const Report& report, bool all) const;

  // These feed it a recording. The first returns which values it needs.
  virtual recording::WantsValues begin_recording(const recording::Reader& /*reader*/,
                                                 const recording::ProcessExit& /*fate*/) {
    return nullptr;
  }
  void add(const recording::ReadEvent& event);
  void end_recording(const recording::Reader& reader);

  // If this is false, the analysis is fed a job's recordings in turn. Otherwise they are read on
  // all cores, each by an analysis of its own, and this one merges those in the job's order.
  [[nodiscard]] virtual bool merges() const { return false; }
  void merge(Analysis& part);

  [[nodiscard]] bool has_findings() const { return !findings_.empty(); }
  std::vector<Finding> take_findings() {
    findings_before_recording_ = 0;
    return std::exchange(findings_, {});
  }
  // It is up to date after finish().
  [[nodiscard]] const Coverage& coverage() const { return coverage_; }
  // Call it after finish(). It adds the findings, and what the analysis could not check.
  void move_results_to(Report& report);

 protected:
  // An analysis must bound how often it calls this, for example to once for each source line. It
  // drops a finding whose first call is at an ignored line.
  void found(Finding finding);
  // The same for a statement of fact, which `ignore=` has no say in.
  void keep(Finding finding) { findings_.push_back(std::move(finding)); }
  // Whatever it drops or cannot see goes here. It is not emptied when findings are taken.
  Coverage& account() { return coverage_; }
  // Says that a rule has more findings than it reports.
  void note_findings_left_out(std::string_view rule);
  [[nodiscard]] bool is_live() const { return setup_.is_live; }
  [[nodiscard]] bool awaits_harm() const { return setup_.awaits_harm; }
  [[nodiscard]] DumpStore* dump_store() const { return setup_.dump_store.get(); }
  [[nodiscard]] const IgnoredLines& ignored() const { return setup_.ignored; }

 private:
  friend class Check;

  // The recording has no step-out for the call: it `never_returned`, or else that part is lost.
  virtual void cut_off(const Call& /*call*/, bool /*never_returned*/) {}
  virtual void recording_ended(const recording::Reader& /*reader*/) {}
  // Takes over what an analysis of the same class knows. Findings that it leaves there are kept.
  virtual void absorb(Analysis& /*part*/) {}

  std::vector<Finding> findings_;
  size_t findings_before_recording_ = 0;
  Coverage coverage_;
  Setup setup_;
};

// What an analysis declares about itself. Its row in session/consumers.cpp does the rest.
struct Kind {
  std::string_view name;   // of its option and its subcommand
  std::string_view title;  // completes "Recorded without norms, so there is no ..."
  // One line for --help. An analysis without it has no option and no subcommand.
  std::string_view help{};
  Needs needs{};
  std::unique_ptr<Analysis> (*make)();
  // What it misses in a recording without `where`, which is then a warning and not a refusal.
  std::string_view without_where{};
  std::string_view all_help{};       // for --all, if its subcommand takes that
  bool is_rule = false;              // `check` runs it
  bool runs_rules = false;           // it is `check`
  bool takes_any_recording = false;  // and says itself what it could not check
  // It gives an account, and looks for no fault. So the page leaves it out, and a program that is
  // being recorded leaves it to the command.
  bool is_account = false;
};

template <class Derived>
std::unique_ptr<Analysis> make() {
  return std::make_unique<Derived>();
}

// Everything that any analysis may look at.
inline recording::ReadOptions reading_options() {
  return {.wants_freed = true, .wants_training_events = true, .wants_memory = true};
}

// The option that a recording with these details lacks for the analysis, or else empty.
std::string_view missing_option(const Kind& kind, const Details& recorded);
std::string_view missing_option(const Details& needed, const Details& recorded);
// Why a rule was not run on a recording without that option.
std::string recorded_without(std::string_view option);
// See Kind::without_where.
void skip_if_without_where(const Kind& kind, const Details& recorded, Coverage& coverage);

}  // namespace simple_trace::analysis
