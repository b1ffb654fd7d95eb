#pragma once

#include <span>

#include "event/exception_event.h"
#include "model/call_event.h"
#include "model/nesting.h"
#include "model/parameter.h"
#include "recording/read/reader.h"

namespace simple_trace::model {

// A number that a backward pass starts from.
struct Loss {
  Call call;  // its first argument is the loss, and its line is the one that calls backward()
  std::optional<double> value{};  // without a loss scaler's factor
  bool is_scaled = false;

  // "train.py:12", which tells a program's losses apart.
  [[nodiscard]] std::string line() const {
    const Site& site = *call.where.site;
    const bool has_caller = !site.caller_file.empty();
    const std::string_view file = (has_caller ? site.caller_file : site.file).text();
    return std::string(file.substr(file.rfind('/') + 1)) + ":" +
           std::to_string(has_caller ? site.caller_line : site.line);
  }
};

struct BackwardPass {
  const Where& where;             // of its first op
  std::span<const Loss> losses;   // none if the program gave backward() a gradient of its own
  std::span<const CallId> roots;  // the calls that made its first gradients, of any shape
};

// A parameter as its optimizer leaves it after a step.
struct SteppedParameter {
  std::shared_ptr<Parameter> parameter;
  TrainingEvent seen;

  [[nodiscard]] bool has_gradient() const {
    return seen.has(TrainingEvent::kHasGradient) && !parameter->gradient_was_zeroed;
  }
};

// A forward op that combines an input with a matrix of weights.
struct Layer {
  const Call& call;
  const TensorInfo& weight;
  const TensorInfo& input;
  WeightKey key;
  bool is_first;  // in its model, so the input is the program's data
};

class ForwardGraph;

// All that a Run tells its subscribers. They hear the same live and from a recording, except where
// that is said below.
struct Events {
  // Every call, including views and the ops inside kernels.
  Event<const Call&, Owner> call_began;
  Event<const Call&, Owner> call_ended;
  Event<const BackwardPass&> backward_began;
  Event<> backward_ended;
  // The run may be ending, so whatever is open must be decided. A live one can go on afterwards.
  Event<> finished;

  // These come with Parts::training, and only for the program's own ops.

  // An op that makes values has returned. Training still has the statistics from before it.
  CallEvent computed;
  // A top-level op has returned, outside any backward pass. It may be an optimizer's, because
  // nothing else tells those from a closure's.
  CallEvent ran_forward;
  Event<const Layer&> layer_ran;  // just before ran_forward
  // The forward ops of a few early passes of training: see model/forward_graph.h.
  Event<const ForwardGraph&> passes_sampled;
  // The flag says that it was added to an earlier gradient that nothing had cleared.
  Event<Parameter&, const TrainingEvent&, bool> gradient_arrived;
  Event<Parameter&, const Call&> gradient_written;
  Event<const TrainingEvent&, std::span<const SteppedParameter>> stepped;
  // For the kinds Moved and Rounded. The parameter is null if the tensor is none.
  Event<const TrainingEvent&, Parameter*> update_measured;
  Event<const TrainingEvent&> grad_mode_changed;
  Event<Parameter&> parameter_freed;

  // With Parts::memory: one turn of the program's loop has ended.
  Event<> iteration_ended;

  // Only live. A recording's exceptions are in its Process.
  Event<const ExceptionEvent&> exception_raised;

  // Only from a recording: each of its events before the model takes it, and its end.
  Event<const recording::ReadEvent&> read;
  Event<> recording_ended;
  // Workers take turns at one file. These come before and after the model forgets the last one.
  Event<> process_ended;
  Event<> process_began;
};

}  // namespace simple_trace::model
