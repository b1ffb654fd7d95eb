#include "analysis/check.h"

#include <algorithm>

namespace simple_trace::analysis {

class Check final : public Analysis {
 public:
  explicit Check(const std::vector<const Kind*>& kinds) {
    for (const Kind* kind : kinds) {
      rules_.push_back({kind, kind->make()});
      fed_.push_back(rules_.back().analysis.get());
    }
  }

  void set_up(const Setup& setup) override {
    Analysis::set_up(setup);
    for (const Rule& rule : rules_) rule.analysis->set_up(setup);
  }
  void call_into(const Call& call) override {
    tell([&](Analysis& rule) { rule.call_into(call); });
  }
  void step_out(const Call& call) override {
    tell([&](Analysis& rule) { rule.step_out(call); });
  }
  void note_training_event(const TrainingEvent& training_event) override {
    tell([&](Analysis& rule) { rule.note_training_event(training_event); });
  }
  void note_exception(const ExceptionEvent& exception) override {
    tell([&](Analysis& rule) { rule.note_exception(exception); });
  }
  void start_afresh() override {
    tell([](Analysis& rule) { rule.start_afresh(); });
  }
  void note_raised() override {
    tell([](Analysis& rule) { rule.note_raised(); });
  }

  void finish() override {
    for (const Rule& rule : rules_) {
      rule.analysis->finish();
      gather(*rule.analysis);
    }
    std::ranges::stable_sort(findings_, {}, [](const Finding& finding) {
      return std::pair(!finding.certain, finding.is_consequence);
    });
  }

  recording::WantsValues begin_recording(const recording::Reader& reader,
                                         const recording::ProcessExit& exit) override {
    fed_.clear();
    std::vector<recording::WantsValues> wishes;
    for (const auto& [kind, analysis] : rules_) {
      if (const auto option = missing_option(*kind, reader.details()); !option.empty()) {
        account().skip(kind->name, recorded_without(option));
        continue;
      }
      skip_if_without_where(*kind, reader.details(), account());
      fed_.push_back(analysis.get());
      wishes.push_back(analysis->begin_recording(reader, exit));
    }
    return [wishes](const Op& op) {
      return std::ranges::any_of(wishes, [&](const auto& wants) { return !wants || wants(op); });
    };
  }

  [[nodiscard]] bool merges() const override {
    return std::ranges::all_of(rules_, [](const Rule& rule) { return rule.analysis->merges(); });
  }

 private:
  struct Rule {
    const Kind* kind;
    std::unique_ptr<Analysis> analysis;
  };

  void cut_off(const Call& call, bool never_returned) override {
    tell([&](Analysis& rule) { rule.cut_off(call, never_returned); });
  }
  void recording_ended(const recording::Reader& reader) override {
    tell([&](Analysis& rule) { rule.end_recording(reader); });
  }

  void absorb(Analysis& part) override {
    for (size_t i = 0; i < rules_.size(); ++i)
      rules_[i].analysis->merge(*static_cast<Check&>(part).rules_[i].analysis);
  }

  template <class Tell>
  void tell(const Tell& tell_one) {
    for (Analysis* rule : fed_) {
      tell_one(*rule);
      if (is_live() && rule->has_findings()) [[unlikely]]
        gather(*rule);
    }
  }

  void gather(Analysis& rule) {
    std::ranges::move(rule.take_findings(), std::back_inserter(findings_));
    account().add(rule.coverage());
  }

  std::vector<Rule> rules_;
  std::vector<Analysis*> fed_;  // those that have their data in the current recording
};

std::unique_ptr<Analysis> make_check(const std::vector<const Kind*>& rules) {
  return std::make_unique<Check>(rules);
}

}  // namespace simple_trace::analysis
