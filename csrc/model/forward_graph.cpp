#include "model/forward_graph.h"

#include <algorithm>
#include <ranges>

namespace simple_trace::model {
namespace {

constexpr int kPasses = 6;  // a GAN has three in each turn of its loop
constexpr size_t kMostGraphs = 8;
constexpr size_t kMostValues = 30'000;

}  // namespace

const TensorInfo* ForwardGraph::Node::result() const {
  const auto* found = std::ranges::find_if(call.results, has_storage);
  return found != call.results.end() ? &found->tensor : nullptr;
}

const ForwardGraph::Node* ForwardGraph::Node::source_of(size_t argument) const {
  const Node* node = argument < makers.size() ? makers[argument] : nullptr;
  while (node != nullptr && copies_first_argument(*node->call.op))
    node = node->makers.empty() ? nullptr : node->makers[0];
  return node;
}

bool ForwardGraph::Node::is_unary() const {
  return std::ranges::count_if(call.arguments, has_storage) == 1 &&
         (call.op->is(Op::kPointwise) || has(Fact::Elementwise, Fact::Relu) ||
          only_copies(*call.op));
}

PassSampler::PassSampler(Events& events, Storages& storages, const Training& training)
    : events_(events), coverage_(storages.coverage), training_(training), makers_(storages) {
  subscribe(events.ran_forward, &PassSampler::ran_forward);
  subscribe(events.backward_began, &PassSampler::backward_began);
  subscribe(events.stepped, &PassSampler::stepped);
}

void PassSampler::stepped(const TrainingEvent& step, std::span<const SteppedParameter> /*all*/) {
  if (optimizers_.size() < kMostGraphs && optimizers_.insert(step.updater).second)
    passes_left_ = kPasses;
}

void PassSampler::ran_forward(const Call& call) {
  if (passes_left_ == 0) [[likely]]
    return;
  // Ops of a closure that build no graph have this phase too, but run with gradients on.
  if (call.where.phase == Phase::Optimizer && training_.is_graph_off()) return;
  if (gives_view(call) && !call.op->has(Fact::EndsConversion)) return;
  values_ += call.arguments.size() + call.results.size();
  if (values_ > kMostValues) {
    if (std::ranges::none_of(graph_.nodes, &ForwardGraph::Node::is_loss))
      coverage_.skip("a forward pass has too many ops for the rules that look at its structure");
    return finish();
  }
  ForwardGraph::Node& node =
      graph_.nodes.emplace_back(call, std::vector<const ForwardGraph::Node*>());
  for (const Value& argument : call.arguments) {
    ForwardGraph::Node** maker = makers_.find(argument);
    node.makers.push_back(maker != nullptr ? *maker : nullptr);
    if (maker != nullptr) (*maker)->users.push_back(&node);
  }
  if (node.result() == nullptr || gives_view(call)) return;
  if (const stats::Summary* stats = training_.stats_of(*node.result())) node.stats = *stats;
  for (const Value& result : call.results) {
    if (has_storage(result)) makers_.set(result.tensor, &node);
  }
}

void PassSampler::backward_began(const BackwardPass& pass) {
  if (passes_left_ == 0) return;
  for (const Loss& loss : pass.losses) {
    if (ForwardGraph::Node** maker = makers_.find(loss.call.arguments[0])) (*maker)->is_loss = true;
  }
  if (--passes_left_ == 0) finish();
}

void PassSampler::finish() {
  for (ForwardGraph::Node& node : graph_.nodes | std::views::reverse)
    node.reaches_loss =
        node.is_loss || std::ranges::any_of(node.users, &ForwardGraph::Node::reaches_loss);
  if (!graph_.nodes.empty()) events_.passes_sampled(graph_);
  makers_.clear();
  graph_ = {};
  values_ = 0;
  passes_left_ = 0;
}

}  // namespace simple_trace::model
