#pragma once

#include <spdlog/fmt/fmt.h>

#include <any>
#include <array>
#include <memory>
#include <span>
#include <string>

#include "check/findings.h"
#include "model/job.h"
#include "model/run.h"
#include "report/report.h"

namespace simple_trace::rules {

// How often a rule must see a fault in training before it reports it.
inline constexpr int kTimesToReport = 10;
// A hint that later steps could refute waits this many steps, unless the run ends first.
inline constexpr int kPatience = 100;
// A symptom waits one step longer, so that its cause comes first.
inline constexpr int kSymptomPatience = kPatience + 1;
// For a hint that rests on the loss not having fallen.
inline constexpr int kLongPatience = 1000;

inline constexpr Needs kNeedsShapes{.details = {.shapes = true}};
inline constexpr Needs kNeedsStats{.details = {.stats = {.summary = true}, .where = true},
                                   .input_stats = true,
                                   .explanations = true};
inline constexpr Needs kNeedsTraining{
    .details = {.stats = {.summary = true}, .where = true, .training = true},
    .input_stats = true,
    .explanations = true};

// Looks for one kind of fault. Each process gets an object of its own, whose constructor subscribes
// to the events of model/events.h that it needs.
class Rule : public model::Subscriber {
 public:
  struct Context {
    std::string_view name;
    model::Run& run;
    const Setup& setup;
    Findings& findings;
    bool prevents_learning;
  };

  explicit Rule(const Context& context) : context_(context) {}
  virtual ~Rule() = default;

  // For a rule that compares the recordings of a job. One more object, whose Run stays empty, gets
  // each process's result in the job's order, and then the whole job.
  virtual std::any take_result() { return {}; }
  virtual void add_result(std::any& /*result*/) {}
  virtual void check_job(const model::Job& /*job*/, Report& /*report*/) {}

  // For a rule with RuleInfo::spans_cells. A finding was raised and the program goes on, or with
  // `is_new_cell` a notebook has begun its next cell. The user then expects to hear of faults anew.
  virtual void report_again(bool /*is_new_cell*/) {}

 protected:
  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] model::Run& run() const { return context_.run; }
  [[nodiscard]] model::Events& events() const { return run().events; }
  [[nodiscard]] const model::Training& training() const { return run().training(); }

  // Calls the handler when an optimizer has made this many steps, and when the run ends.
  template <class Derived>
  void decide_after(int64_t steps, void (Derived::*handler)()) {
    keep(events().stepped.subscribe([=, this](const TrainingEvent& step, auto /*all*/) {
      if (run().progress().of(step.updater).steps == steps)
        (static_cast<Derived*>(this)->*handler)();
    }));
    subscribe(events().finished, handler);
  }

  // Only the first for each line and parameter is shown, and those of all ranks are merged.
  void report(Finding finding) const { context_.findings.add_once(named(std::move(finding))); }
  // The same for what another rule's finding may explain: see RuleInfo::prevents_learning.
  void report_symptom(Finding finding) const;
  // The same for a call that is ending, whose arguments `dump=` then saves.
  void report_with_dump(Finding finding) const;
  // For a rule that bounds its findings itself, and for check_job().
  void report_always(Finding finding) const { context_.findings.add(named(std::move(finding))); }

 private:
  [[nodiscard]] Finding named(Finding finding) const;

  Context context_;
};

// A rule that is made of several, which share its name.
template <class... Parts>
class All final : public Rule {
 public:
  using Rule::Rule;

  std::any take_result() override {
    Results results;
    for (size_t i = 0; i < parts_.size(); ++i) results[i] = parts_[i]->take_result();
    return std::ranges::any_of(results, &std::any::has_value) ? results : std::any();
  }
  void add_result(std::any& result) override {
    for (size_t i = 0; i < parts_.size(); ++i) {
      if (std::any& own = std::any_cast<Results&>(result)[i]; own.has_value())
        parts_[i]->add_result(own);
    }
  }
  void check_job(const model::Job& job, Report& report) override {
    for (const auto& part : parts_) part->check_job(job, report);
  }

 private:
  using Results = std::array<std::any, sizeof...(Parts)>;

  std::array<std::unique_ptr<Rule>, sizeof...(Parts)> parts_{std::make_unique<Parts>(context())...};
};

// What a rule declares about itself. Its row in rules/registry.cpp does the rest.
struct RuleInfo {
  std::string_view name{};
  std::string_view page{};  // in Markdown; docs/architecture.md gives its form
  Needs needs{};            // it is not run on a recording that lacks these details
  std::unique_ptr<Rule> (*make)(const Rule::Context&) = nullptr;
  // What it misses in a recording without `where`, if it can run on one all the same.
  std::string_view without_where{};
  bool spans_cells = false;  // of a notebook; other rules start afresh in each
  // Once it has a finding, the symptoms that other rules would report are dropped.
  bool prevents_learning = false;

  // The option that a recording with these details lacks for it, or else empty.
  [[nodiscard]] std::string_view missing_option(const Details& recorded) const;
};

template <class Derived>
std::unique_ptr<Rule> make(const Rule::Context& context) {
  return std::make_unique<Derived>(context);
}

// Why a rule was not run on a recording without that option.
std::string recorded_without(std::string_view option);

// "Net" for "Net.fc.weight".
inline std::string_view root_of(Symbol name) {
  return name.text().substr(0, name.text().find('.'));
}

using Node = model::ForwardGraph::Node;

// Whether the line is the user's own, and not an installed package's.
inline bool is_users(const Site& site) {
  return site.file == site.caller_file;
}

// "a mean of 0.5 and a deviation of 0.29"
std::string moments_text(const stats::Moments& moments);

// A finding with the location of `at`.
Finding finding_at(bool certain, std::string message, const Call& at);
// Adds the call and its source line.
void add_related(Finding& finding, std::string_view name, const Call& call);
// Adds the line that called the model, for a finding at a dropout or a batch norm inside it.
void add_model_call(Finding& finding, const TrainingEvent& model_call);
// Adds them to the finding's parameters, and lists the first few if there are several.
void add_parameters(Finding& finding, std::span<const Symbol> names);
// "Net.fc.weight" or "Net.fc.weight and 3 more parameters", and then the verb that fits.
std::string parameters_then(std::span<const Symbol> names, std::string_view one,
                            std::string_view many);

}  // namespace simple_trace::rules
