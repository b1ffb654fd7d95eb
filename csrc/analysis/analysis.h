#pragma once

#include <memory>
#include <vector>

#include "event/consumer.h"
#include "event/finding.h"
#include "format/json.h"
#include "format/report.h"
#include "recording/read/reader.h"

namespace simple_trace::analysis {

// Turns calls into findings. The same class serves live tracing, where it gets the calls of one
// process, and the command and the page, where it gets the recordings of one job in turn. It is
// used by one thread at a time, and the calls already have all their figures.
class Analysis {
 public:
  Analysis() = default;
  virtual ~Analysis() = default;
  Analysis(const Analysis&) = delete;
  Analysis& operator=(const Analysis&) = delete;

  virtual void call_into(const Call& /*call*/) {}
  virtual void step_out(const Call& /*call*/) {}
  // Decides whatever is still open, because this may be the end. In live tracing more calls can
  // follow.
  virtual void finish() {}

  // The subcommand's output. `all` is whether --all was given.
  [[nodiscard]] virtual std::string text(const Report& report, bool all) const;
  [[nodiscard]] virtual Json json(const Report& report, bool all) const;

  // These feed it a recording.
  void add(const recording::ReadEvent& event);
  void end_recording(const recording::Reader& reader);

  [[nodiscard]] bool has_findings() const { return !findings_.empty(); }
  std::vector<Finding> take_findings() {
    findings_before_recording_ = 0;
    return std::exchange(findings_, {});
  }

 protected:
  // An analysis must bound how often it calls this, for example to once for each source line.
  void found(Finding finding) { findings_.push_back(std::move(finding)); }
  [[nodiscard]] bool is_live() const { return is_live_; }

 private:
  friend class LiveAnalysis;

  // The recording has no step-out for the call: it `never_returned`, or else that part is lost.
  virtual void cut_off(const Call& /*call*/, bool /*never_returned*/) {}
  virtual void recording_ended(const recording::Reader& /*reader*/) {}

  std::vector<Finding> findings_;
  size_t findings_before_recording_ = 0;
  bool is_live_ = false;
};

// What an analysis declares about itself. Its row in session/consumers.cpp does the rest.
struct Kind {
  std::string_view name;   // of its option and its subcommand
  std::string_view title;  // completes "Recorded without norms, so there is no ..."
  // One line for --help. An analysis without it has no option and no subcommand, only the page.
  std::string_view help{};
  Needs needs{};
  std::unique_ptr<Analysis> (*make)();
  // What it misses in a recording without `where`, which is then a warning and not a refusal.
  std::string_view without_where{};
  std::string_view all_help{};  // for --all, if its subcommand takes that
};

template <class Derived>
std::unique_ptr<Analysis> make() {
  return std::make_unique<Derived>();
}

// The option that a recording with these details lacks for the analysis, or else empty.
std::string_view missing_option(const Kind& kind, const Details& recorded);

}  // namespace simple_trace::analysis
