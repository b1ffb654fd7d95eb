#pragma once

#include "check/rule.h"

namespace simple_trace::rules {

// Finds ops that take the samples of a batch for the positions of a sequence.
class SequenceAxis final : public Rule {
 public:
  explicit SequenceAxis(const Context& context) : Rule(context) {
    subscribe(events().passes_sampled, &SequenceAxis::passes_sampled);
  }

 private:
  void passes_sampled(const model::ForwardGraph& graph) {
    const Node* suspect = nullptr;  // the first in this pass
    const TensorInfo* data = nullptr;
    const Node* positions = nullptr;
    for (const Node& node : graph.nodes) {
      const TensorInfo* input =
          model::tensor_in(node.call.arguments, node.has(Fact::Embedding) ? 1 : 0);
      if (!node.reaches_loss || input == nullptr) continue;
      if (data == nullptr && node.has(Fact::Layer)) data = input;
      if (adds_slice_along_first_dimension(node)) positions = &node;
      if (positions != nullptr && node.has(Fact::Attention))
        check_positions(*std::exchange(positions, {}), node);
      if (const auto sizes = length_and_batch_of(node);
          sizes && suspect == nullptr && data != nullptr && data->shape.size() > 1 &&
          sizes->second > 1 && sizes->first != sizes->second &&
          std::minmax(data->shape[0], data->shape[1]) == std::minmax(sizes->first, sizes->second))
        suspect = &node;
      if (node.has(Fact::Loss) && !node.has(Fact::CtcLoss) && suspect != nullptr)
        check(*suspect, node);
      if (node.is_loss) std::tie(suspect, data) = std::pair(nullptr, nullptr);
    }
  }

  static std::optional<std::pair<int64_t, int64_t>> length_and_batch_of(const Node& node) {
    const std::vector<int64_t>& shape = node.call.arguments[0].tensor.shape;
    if (node.has(Fact::Attention) && shape.size() == 4) return std::pair(shape[2], shape[0]);
    if (!node.has(Fact::Recurrent) || shape.size() != 3) return std::nullopt;
    return node.call.is_set("batch_first") ? std::pair(shape[1], shape[0])
                                           : std::pair(shape[0], shape[1]);
  }

  // As in `x + table[:len(x)]`, where the table has the shape [positions, 1, features].
  static bool adds_slice_along_first_dimension(const Node& node) {
    const TensorInfo* table =
        node.has(Fact::AddsScaled) ? model::tensor_in(node.call.arguments, 1) : nullptr;
    const std::vector<int64_t>& shape = node.call.arguments[0].tensor.shape;
    return table != nullptr && node.makers[1] == nullptr && !table->fills_storage &&
           table->offset == 0 && shape.size() == 3 &&
           table->shape == std::vector<int64_t>{shape[0], 1, shape[2]};
  }

  void check_positions(const Node& sum, const Node& attention) {
    const std::vector<int64_t>& shape = sum.call.arguments[0].tensor.shape;
    if (shape[0] == shape[1] || length_and_batch_of(attention) != std::pair(shape[1], shape[0]))
      return;
    Finding finding =
        finding_at(false, "The positions are added along the samples of the batch", sum.call);
    add_related(finding, "used", attention.call);
    finding.add("measured", fmt::format("{0} rows of a table are added, and attention then runs "
                                        "over {0} sequences of length {1}",
                                        shape[0], shape[1]));
    finding.add("fix",
                "Slice the table by the length of the sequences, and add it along that dimension.");
    report(std::move(finding));
  }

  void check(const Node& layer, const Node& loss) {
    const auto [length, batch] = length_and_batch_of(layer).value_or(std::pair(0, 0));
    const std::vector<int64_t>& rows = loss.call.arguments[0].tensor.shape;
    if (rows.empty() || rows.size() > 2 || rows[0] != length ||
        (rows.size() == 2 && rows[1] == batch))
      return;
    Finding finding = finding_at(
        false,
        op_title(layer.call) + " takes the samples of a batch for the positions of a sequence",
        layer.call);
    add_related(finding, "loss", loss.call);
    finding.add("measured",
                fmt::format("it runs over {} sequences of length {}, but the loss has {} rows",
                            batch, length, length));
    finding.add("fix", "Set batch_first to fit the data, or swap the first two dimensions.");
    report(std::move(finding));
  }
};

}  // namespace simple_trace::rules
