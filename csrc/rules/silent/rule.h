#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <unordered_map>

#include "event/finding.h"
#include "model/memory_usage.h"
#include "model/operands.h"
#include "model/training.h"

namespace simple_trace::analysis::silent {

// How often a rule must see a fault before it believes it.
inline constexpr int kTimesToBelieve = 10;
// A hint that later steps could refute waits this long, unless the run ends first.
inline constexpr int kPatience = 100;

// What the rules know about one process.
struct Run {
  explicit Run(Coverage& account) : coverage(account), training(account) {}

  Coverage& coverage;
  model::Training training;
  model::MemoryUsage memory;
  std::function<void(Finding)> report;
  DumpStore* dump_store = nullptr;
  // It rises when ops may have been missed: they ran untraced or in a replayed CUDA graph, or the
  // recording is damaged.
  uint64_t gaps = 0;
};

class Rule : public model::TrainingObserver {
 public:
  explicit Rule(Run& run) : run_(run) {}

  // See MemoryUsage::add().
  virtual void iteration_ended() {}
  // The run may be ending. In live tracing it can go on afterwards.
  virtual void finish() {}

 protected:
  [[nodiscard]] Run& run() const { return run_; }
  [[nodiscard]] const model::Training& training() const { return run_.training; }
  // Reports a finding about a call that is ending, whose arguments `dump=` then saves.
  void report_with_dump(Finding finding) const;

 private:
  Run& run_;
};

std::unique_ptr<Rule> make_no_gradient(Run& run);
std::unique_ptr<Rule> make_not_updated(Run& run);
std::unique_ptr<Rule> make_remade_layers(Run& run);   // a part of not_updated
std::unique_ptr<Rule> make_lost_gradients(Run& run);  // these two are the halves of update_lost
std::unique_ptr<Rule> make_lost_updates(Run& run);
std::unique_ptr<Rule> make_stale_gradient(Run& run);
std::unique_ptr<Rule> make_broadcast(Run& run);
std::unique_ptr<Rule> make_double_activation(Run& run);
std::unique_ptr<Rule> make_spike(Run& run);
std::unique_ptr<Rule> make_leak(Run& run);

// What a rule has noted about the values in some storages.
template <class Mark>
class Marks {
 public:
  explicit Marks(Run& run) : coverage_(run.coverage) {}

  [[nodiscard]] bool empty() const { return marks_.empty(); }
  // Null if there is no tensor or no mark.
  Mark* find(const TensorInfo* tensor) {
    const auto found = tensor != nullptr && !empty() ? marks_.find(tensor->storage) : marks_.end();
    return found != marks_.end() ? &found->second : nullptr;
  }
  Mark* find(const Value& value) {
    return find(model::has_storage(value) ? &value.tensor : nullptr);
  }
  void set(const TensorInfo& tensor, Mark mark) {
    empty_if_full(marks_, kMostMarks, "tensors that a rule follows", coverage_);
    marks_[tensor.storage] = std::move(mark);
  }
  void forget(uint64_t storage) {
    if (!empty()) marks_.erase(storage);
  }
  void clear() { marks_.clear(); }

  // Gives the mark, or none, to each result that holds new values. A view keeps what it has.
  void set_results(const Call& call, const std::optional<Mark>& mark) {
    if (empty() && !mark) return;
    const model::ArgumentStorages arguments(call);
    for (const Value& result : call.results) {
      if (!model::has_storage(result)) continue;
      const TensorInfo& tensor = result.tensor;
      const bool is_view =
          (!tensor.written || call.op->is(Op::kView)) && arguments.contains(tensor.storage);
      if (is_view && !call.op->is(Op::kBringsData)) continue;
      mark && (tensor.fills_storage || !tensor.written) ? set(tensor, *mark)
                                                        : forget(tensor.storage);
    }
  }

 private:
  static constexpr size_t kMostMarks = 50'000;

  Coverage& coverage_;
  std::unordered_map<uint64_t, Mark> marks_;
};

// "Net" for "Net.fc.weight".
inline std::string_view root_of(Symbol name) {
  return name.text().substr(0, name.text().find('.'));
}

// A finding with the location of `at`.
Finding finding_at(std::string_view rule, bool certain, std::string message, const Call& at);
// Adds the call and its source line.
void add_related(Finding& finding, std::string_view name, const Call& call);
// Adds them to the finding's parameters, and lists the first few if there are several.
void add_parameters(Finding& finding, std::span<const Symbol> names);
// "Net.fc.weight" or "Net.fc.weight and 3 more parameters", and then the verb that fits.
std::string parameters_then(std::span<const Symbol> names, std::string_view one,
                            std::string_view many);

}  // namespace simple_trace::analysis::silent
