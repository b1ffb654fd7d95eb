#pragma once

#include <bitset>
#include <deque>

#include "base/bit_set.h"
#include "check/rule.h"

namespace simple_trace::rules {

// Follows the values of some parameters through the forward pass, and notes where they go on
// without autograd's graph. Those places are the cuts.
class Cuts {
 public:
  using Sources = BitSet;
  static constexpr size_t kMostCuts = 64;

  // Those that no correct program makes come first.
  enum class Kind : uint8_t {
    Tensor,
    Numpy,
    Checkpoint,
    Detach,
    Data,
    Leaf,
    GraphOff,
    Number,
    Discrete,
    Compiled,
    Flat  // the graph goes on, but carries only zeros
  };
  struct Cut {
    Kind kind;
    Call at;
    Sources sources{};
    // What left torch and what came back. If only the first varies, the two are unrelated.
    std::optional<std::pair<double, double>> norms{};
    bool is_in_doubt = false;
  };

  // Gives an argument's number among the sources, if it is one.
  using SourceOf = std::function<std::optional<size_t>(const TensorInfo&)>;

  Cuts(model::Run& run, SourceOf source_of)
      : training_(run.training()), source_of_(std::move(source_of)), marks_(run.storages) {}

  void note_graph(const TrainingEvent& event);
  void add(const Call& call);
  // The cuts that the values of its first argument have come through.
  std::vector<const Cut*> behind(const Call& loss);
  // Call it when there is nothing left to follow.
  void start_again();
  // And this when the numbers of the sources are free for others.
  void forget_sources() {
    cuts_.clear();
    dropped_.clear();
  }
  // Whether the source's values have met a cut for which there was no room.
  [[nodiscard]] bool has_lost_track_of(size_t source) const { return dropped_.contains(source); }

 private:
  struct Mark {
    Sources uncut;
    std::bitset<kMostCuts> cuts;
    // A custom Function runs with the graph off too, but its results come back into the graph.
    Sources suspended{};
    std::bitset<kMostCuts> passed{};  // among `cuts`, and to blame only if no other cut follows
    // What has taken these values out of the graph, if they have only been copied since.
    std::optional<std::pair<Kind, std::shared_ptr<const Call>>> leaving{};

    [[nodiscard]] bool any() const { return !uncut.empty() || cuts.any(); }
  };
  // Values that Python has been given.
  struct Escape {
    Mark mark;
    Call at;
    std::optional<double> number;  // from item(), or else they are a list or an array
    double norm;
    double elements;
    bool is_fresh = true;  // no op has computed anything since
  };
  struct Graph {
    ThreadId thread;
    bool is_off = false;
    Call first;                        // that found it off
    const Site* checkpoint = nullptr;  // the line that began a reentrant one
    bool is_fed =
        false;  // with an input that requires a gradient, so it will run again with a graph
  };

  void cut(Mark& mark, Kind kind, const Call& at);
  // For values that have left the graph and have then been told to require a gradient again.
  void cut_if_new_leaf(Mark& mark, const TensorInfo& tensor, const Call& user);
  [[nodiscard]] std::pair<Kind, Call> cause_while_off(const Call& call) const;
  Mark mark_of(const Value& value, const Call& user);
  void note_escape(const Call& call, bool gives_number);
  void note_detach(const Call& call);
  void note_result(const Call& call, const TensorInfo& result);
  Mark mark_of_result(const Call& call, const TensorInfo& result);
  Mark brought_back(const Call& call, const TensorInfo& result);
  void add_numbers(const Call& call, Mark& mark);

  const model::Training& training_;
  SourceOf source_of_;
  model::StorageSlot<Mark> marks_;
  std::vector<Cut> cuts_;  // it never moves them
  Sources dropped_;
  std::deque<Escape> escapes_;
  Graph graph_;
};

}  // namespace simple_trace::rules
