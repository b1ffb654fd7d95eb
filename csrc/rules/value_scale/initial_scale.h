#pragma once

#include "check/rule.h"

namespace simple_trace::rules {

// Finds the first layer at which a fresh model's values are far from 1.
class InitialScale final : public Rule {
 public:
  explicit InitialScale(const Context& context) : Rule(context) {
    subscribe(events().layer_ran, &InitialScale::layer_ran);
    subscribe(events().ran_forward, &InitialScale::ran_forward);
    subscribe(events().stepped, &InitialScale::stepped);
  }

 private:
  static constexpr double kLargeData = 20;
  static constexpr double kSmallData = 0.02;
  static constexpr double kLargeResult = 10;
  static constexpr double kLargeGain = 5;

  void layer_ran(const model::Layer& layer) {
    if (training().steps() > 0 || finding_ || training().is_graph_off()) [[likely]]
      return;
    const TensorInfo* result = model::tensor_in(layer.call.results, 0);
    const model::Writer& initialiser = training().values().writer_of(layer.weight.storage);
    if (result == nullptr || !layer.weight.trainable || !result->in_graph ||
        !initialiser.is_random || !model::is_floating_point(layer.input))
      return;
    const auto input = training().values().moments_of(layer.input);
    const auto output = training().values().moments_of(*result);
    if (!input || !output) return;
    if (layer.is_first && (input->root_mean_square > kLargeData ||
                           (input->largest < kSmallData && input->deviation > 0))) {
      finding_ = finding_at(false,
                            fmt::format("{} is trained on data that is not normalised",
                                        root_of(layer.weight.parameter)),
                            layer.call);
      finding_->add("measured", "the first batch has " + moments_text(*input));
      finding_->add("fix", "Scale each feature to a mean near 0 and a deviation near 1.");
    } else if (output->deviation > std::max(kLargeResult, kLargeGain * input->root_mean_square)) {
      finding_ = finding_at(false,
                            parameters_then({&layer.weight.parameter, 1},
                                            "starts with values that are too large", ""),
                            initialiser.call_on(layer.call.thread));
      add_related(*finding_, "used", layer.call);
      finding_->add("measured",
                    fmt::format("the layer turns a root mean square of {:.3g} into one of {:.3g}",
                                input->root_mean_square, output->root_mean_square));
      finding_->add("fix",
                    "Draw the weights with a deviation near 1 / sqrt(inputs), as torch's layers do "
                    "by default.");
    } else {
      return;
    }
    finding_->add_parameter(layer.weight.parameter);
    result_ = result->storage;
  }

  // A norm or a factor straight after the layer makes its scale harmless.
  void ran_forward(const Call& call) {
    if (result_ == 0 || call.op->has(Fact::Layer) || model::gives_view(call)) [[likely]]
      return;
    if (!model::ArgumentStorages(call).contains(result_)) return;
    result_ = 0;
    if (call.op->has(Fact::ChannelsFirst, Fact::NormalisesUnits, Fact::Mul, Fact::Div))
      finding_.reset();
  }

  void stepped(const TrainingEvent& /*step*/, std::span<const model::SteppedParameter> /*all*/) {
    result_ = 0;
    if (auto finding = std::exchange(finding_, {})) report(*std::move(finding));
  }

  std::optional<Finding> finding_;
  uint64_t result_ = 0;  // the storage of that layer's result, until an op has used it
};

}  // namespace simple_trace::rules
