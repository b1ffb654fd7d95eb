#pragma once

#include "check/rule.h"

namespace simple_trace::rules {

// What an option and the subcommand of the same name run.
struct Analysis {
  std::span<const RuleInfo* const> rules;
  model::Parts parts{};
  bool (*reads_values_of)(const Op&) = nullptr;  // null for every op
  bool is_report = false;                        // it looks for no fault, and gives no verdict
};

// What the rules leave of one recording.
struct CheckedRecording {
  model::Process process{};
  Coverage coverage{};
  std::vector<Finding> findings{};
  std::vector<std::pair<const RuleInfo*, std::any>> results{};  // see Rule::take_result()
};

// Runs the rules of an analysis over one Run, which the caller feeds.
class Checker : public model::Subscriber {
 public:
  Checker(const Analysis& analysis, const Setup& setup, model::Run& run);

  // See Rule::report_again().
  void report_again(bool is_new_cell);
  // Call it after Run::end_recording().
  CheckedRecording take_recording();

  Findings findings;

 protected:
  const Setup& setup_;
  model::Run& run_;
  std::vector<std::pair<const RuleInfo*, std::unique_ptr<Rule>>> rules_;

 private:
  void start_rules();
  void end_rules();

  CheckedRecording checked_;
};

// Puts together what the rules have made of each recording of a job. Its Run stays empty.
class JobChecker : Checker {
 public:
  using Checker::Checker;

  // In the job's order, so that the number of cores that read them cannot change a report.
  void add(CheckedRecording recording);
  // Adds the findings, and what the rules could not check.
  void finish(Report& report);
  [[nodiscard]] const model::Job& job() const { return job_; }

 private:
  model::Job job_;
  Findings of_processes_{setup_, run_.coverage};
};

// Certain findings come first, and among each kind the causes.
void sort_findings(std::vector<Finding>& findings);

}  // namespace simple_trace::rules
