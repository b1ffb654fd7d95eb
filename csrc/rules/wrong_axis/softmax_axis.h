#pragma once

#include <map>
#include <ranges>

#include "check/rule.h"
#include "report/value_text.h"

namespace simple_trace::rules {

// Compares the dimension of each softmax with what is done with its result.
class SoftmaxAxis final : public Rule {
 public:
  explicit SoftmaxAxis(const Context& context) : Rule(context) {
    subscribe(events().passes_sampled, &SoftmaxAxis::passes_sampled);
  }

 private:
  struct Softmax {
    const Node& node;
    size_t dimension;
    const TensorInfo& result;
  };

  void passes_sampled(const model::ForwardGraph& graph) {
    // A line is at fault only if it is so in every call, since sizes may agree by chance in one.
    std::map<uint32_t, std::optional<Finding>> lines;
    for (const Node& node : graph.nodes) {
      if (!node.reaches_loss || !node.has(Fact::Softmax, Fact::LogSoftmax)) continue;
      const std::optional<size_t> dimension = model::dimension_of(node.call);
      if (!dimension || node.result() == nullptr ||
          node.result()->shape != node.call.arguments[0].tensor.shape)
        continue;
      std::optional<Finding> finding = check({node, *dimension, *node.result()});
      if (!lines.try_emplace(node.call.where.site->id, finding).second && !finding)
        lines[node.call.where.site->id].reset();
    }
    for (auto& [site, finding] : lines) {
      if (finding) report_symptom(*std::move(finding));
    }
  }

  static std::optional<Finding> check(const Softmax& softmax) {
    const Node* scores = softmax.node.source_of(0);
    while (scores != nullptr && (scores->is_unary() || scores->has(Fact::Masks, Fact::AddsScaled)))
      scores = scores->source_of(0);
    // Attention's scores come from no layer, and it may have a single key.
    const bool is_of_layer = scores != nullptr && model::takes_parameter(scores->call);
    if (is_of_layer && softmax.result.shape[softmax.dimension] == 1)
      return finding_about(softmax, "has the length 1, so the result is a constant", {});
    const Node* last = &softmax.node;
    const Node* user = only_user_of(*last);
    for (; user != nullptr && (user->is_unary() || user->is_dropout()); user = only_user_of(*last))
      last = user;
    if (user == nullptr) return std::nullopt;
    const size_t position = std::ranges::find(user->makers, last) - user->makers.begin();
    const TensorInfo& taken = user->call.arguments[position].tensor;
    if (position > 1 || taken.shape.size() < 2) return std::nullopt;
    const auto is_other_than = [&](size_t dimension) {
      const int64_t size = taken.shape[dimension];
      if (softmax.result.shape[softmax.dimension] != size)
        return std::ranges::count(softmax.result.shape, size) > 0;
      return last->result()->shape == softmax.result.shape &&
             taken.elements() == softmax.result.elements() && size > 1 &&
             !model::only_copies(*last->call.op) &&
             stride_of(*last->result(), softmax.dimension) != stride_of(taken, dimension);
    };
    const size_t rank = taken.shape.size();
    if (user->has(Fact::MultipliesMatrices)) {
      const bool is_attention =
          scores != nullptr && scores->has(Fact::MultipliesMatrices) && !is_of_layer && rank > 2;
      if (!is_attention || !is_other_than(rank - 1 - position)) return std::nullopt;
      return finding_about(softmax, "is not the one that the next product sums over", user->call);
    }
    if (!user->has(Fact::Loss) || position != 0) return std::nullopt;
    const bool is_wrong = user->has(Fact::CtcLoss) ? is_other_than(rank - 1)
                          : user->has(Fact::CrossEntropy, Fact::PicksLogProbabilities)
                              ? is_other_than(1)
                              : softmax.dimension == 0 && taken.shape == softmax.result.shape;
    if (!is_wrong) return std::nullopt;
    return finding_about(softmax, "is not that of the loss's classes", user->call);
  }

  // Among those that reach the loss.
  static const Node* only_user_of(const Node& node) {
    auto users = node.users | std::views::filter(&Node::reaches_loss);
    return std::ranges::distance(users) == 1 ? users.front() : nullptr;
  }

  static int64_t stride_of(const TensorInfo& tensor, size_t dimension) {
    if (tensor.strides.size() == tensor.shape.size()) return tensor.strides[dimension];
    uint64_t stride = 1;
    for (const int64_t size : tensor.shape | std::views::drop(dimension + 1)) stride *= size;
    return static_cast<int64_t>(stride);
  }

  static Finding finding_about(const Softmax& softmax, std::string_view why, const Call& user) {
    const Call& call = softmax.node.call;
    Finding finding = finding_at(
        false, fmt::format("{} is taken over a dimension that {}", op_title(call), why), call);
    add_related(finding, "used", user);
    finding.add("measured", fmt::format("it normalises dimension {} of the shape {}",
                                        softmax.dimension, shape_text(softmax.result)));
    finding.add("fix",
                "Give `dim` the dimension of the alternatives. A single output needs no softmax.");
    return finding;
  }
};

}  // namespace simple_trace::rules
