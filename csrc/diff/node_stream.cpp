#include "diff/node_stream.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <utility>

#include "diff/settings.h"
#include "model/operands.h"

namespace simple_trace::diff {
namespace {

using Kind = Value::Kind;
using recording::ReadEvent;

uint64_t hash_of(std::string_view text) {
  return std::hash<std::string_view>{}(text);
}

uint64_t hash_of(const Value& value) {
  switch (value.kind) {
    case Kind::Float: return std::bit_cast<uint64_t>(value.real);
    // 2 and 2.0 are the same argument.
    case Kind::Int: return std::bit_cast<uint64_t>(static_cast<double>(value.integer));
    case Kind::Bool:
    case Kind::List: return value.integer;
    case Kind::Word:
    case Kind::String: return hash_of(value.text);
    default: return static_cast<uint64_t>(value.kind);
  }
}

StatePtr number_state(const Value& value) {
  const double number = value.kind == Kind::Float ? value.real : static_cast<double>(value.integer);
  auto state = std::make_shared<TensorState>();
  state->fingerprint = hash_of(value);
  state->known = true;
  state->size = 1;
  state->counts = value.kind != Kind::Float;
  state->has_nan = state->only_nan = value.kind == Kind::Float && std::isnan(number);
  state->has_inf = value.kind == Kind::Float && std::isinf(number);
  state->non_finite = state->has_nan ? 1 : state->has_inf ? state->fingerprint : 0;
  state->min = state->max = state->mean = static_cast<float>(number);
  state->norm = std::isfinite(number) ? std::abs(number) : 0;
  state->source = TensorState::Source::Computed;
  state->sketch = {std::abs(number) < stats::kLargestSketched ? static_cast<float>(number) : 0};
  return state;
}

// See TensorState::cancelled. The gradient of a bias that softmax ignores is an example.
float cancelled_terms(const Node& node, const TensorState& result) {
  constexpr double kRounding = 1e-5;
  if (result.norm < 0 || result.size < 2 || !result.floating || result.has_nan || result.has_inf)
    return 0;
  double terms = 0;
  bool has_only_noise = true;
  for (const StatePtr& input : node.inputs) {
    terms = std::max<double>(terms, input->cancelled);
    has_only_noise &= input->cancelled > 0 || input->norm == 0;
    if (node.op->has(Fact::Adds) && input->norm > 0 && input->norm < stats::kLargestSketched &&
        input->size >= result.size) {
      terms = std::max(terms, input->typical_number());
    }
  }
  // Adam scales a gradient up however small it is, which leaves it as meaningless.
  if (node.phase == Phase::Optimizer && has_only_noise && terms > 0)
    terms = std::max(terms, 2 * result.typical_number() / kRounding);
  return result.typical_number() < kRounding * terms ? static_cast<float>(terms) : 0;
}

}  // namespace

std::optional<Node> NodeStream::next() {
  while (ready_.empty()) {
    const ReadEvent* event = reader_.next();
    note_live_storages(event != nullptr ? event->time_ns : INT64_MAX);
    if (event == nullptr) {
      note_end();
      return std::nullopt;
    }
    const Call& call = *event->call;
    const bool is_the_programs = run_.add(*event) == model::Owner::Program;
    if (!is_the_programs || event->kind != ReadEvent::Kind::StepOut || call.op->is(Op::kNote))
      continue;
    if (event->stream >= threads_.size()) threads_.resize(event->stream + 1);
    add_call(threads_[event->stream], call);
  }
  Node node = std::move(ready_.front());
  ready_.pop_front();
  return node;
}

void NodeStream::note_live_storages(int64_t before_ns) {
  while (const auto live_storages = reader_.take_live_storages(before_ns)) {
    storages_.keep_only(live_storages->storages);
    add_live_tensors(/*are_alive=*/true);
  }
}

void NodeStream::note_end() {
  if (nodes_at_live_tensors_ != nodes_) add_live_tensors(/*are_alive=*/false);
}

void NodeStream::add_live_tensors(bool are_alive) {
  live_tensors_.emplace_back(nodes_, LiveTensors{storages_.contents(), are_alive, returned_});
  nodes_at_live_tensors_ = nodes_;
}

void NodeStream::note_returned(const Call& call) {
  if (call.depth > 0) return;
  returned_ = {};
  if (call.results.empty() || call.results[0].kind != Kind::Tensor) return;
  const TensorInfo& tensor = call.results[0].tensor;
  returned_ = {CallId::of(call), tensor.elements()};
  for (const int64_t extent : tensor.shape) {
    if (extent != 1) returned_.shape = combine(returned_.shape, extent);
  }
}

std::optional<LiveTensors> NodeStream::take_live_tensors(uint64_t nodes) {
  if (live_tensors_.empty() || live_tensors_.front().first > nodes) return std::nullopt;
  LiveTensors oldest = std::move(live_tensors_.front().second);
  live_tensors_.pop_front();
  return oldest;
}

void NodeStream::add(Thread& thread, std::optional<Node> node) {
  if (!node) return;
  ++nodes_;
  thread.newest_node = node->id.index;
  const bool stems_from_module = !node->site->module.empty() || node->has_input_from_module();
  for (const Node::Result& result : node->results) {
    node->values = combine(node->values, result.state->fingerprint);
    result.state->stems_from_module = result.contents()->stems_from_module = stems_from_module;
  }
  ready_.push_back(std::move(*node));
}

void NodeStream::add_call(Thread& thread, const Call& call) {
  if (call.where.label.text() == kPrintingLabel) return add(thread, printing(thread, call));
  if (!thread.printed.empty()) thread.printed.clear();
  note_returned(call);
  const int64_t items = model::count_items(call);
  if (items == 0) return add(thread, node_of(thread, call));
  // Each item becomes a node, because the other run may have used a loop or another order.
  Call alone;
  for (int64_t index = 0; index < items; ++index) {
    model::select_item(call, {index, items}, alone);
    std::optional<Node> node = node_of(thread, alone);
    if (node) node->item = static_cast<int32_t>(index);
    add(thread, std::move(node));
  }
}

// The ops that print a tensor depend on its values, so together they count as one reading of it.
std::optional<Node> NodeStream::printing(Thread& thread, const Call& call) {
  if (call.depth > 0) return std::nullopt;
  const auto* tensor = std::ranges::find(call.arguments, Kind::Tensor, &Value::kind);
  // Several views of one storage may be printed in a row.
  const auto part_of = [](const TensorInfo& info) {
    return combine(combine(info.storage, info.offset), std::bit_cast<uint64_t>(info.elements()));
  };
  const bool is_next =
      tensor != call.arguments.end() && thread.printed.insert(part_of(tensor->tensor)).second;
  for (const Value& result : call.results) {
    if (result.kind != Kind::Tensor) continue;
    thread.printed.insert(part_of(result.tensor));
    if (tensor == call.arguments.end() || result.tensor.storage != tensor->tensor.storage)
      storages_.forget(result.tensor);
  }
  if (!is_next) return std::nullopt;
  Node node = begin_node(call);
  node.reads = true;
  node.name = hash_of(kPrintingLabel);
  node.arguments = 0;
  node.inputs.resize(1, storages_.read(tensor->tensor));
  node.results.push_back({std::make_shared<TensorState>(*node.inputs[0])});
  return node;
}

std::optional<Node> NodeStream::node_of(Thread& thread, const Call& call) {
  const Op& op = *call.op;
  const bool raises_first =
      call.raised && (thread.newest_node <= call.index || op.is(Op::kTorchKernel));
  if (call.raised && !raises_first) return std::nullopt;
  const bool is_view = op.is(Op::kView) && !op.is(Op::kBringsData);
  if (is_view && !call.arguments.empty() && call.arguments[0].kind == Kind::Tensor)
    storages_.note_base(call.arguments[0].tensor);
  if (!call.raised && (op.is(Op::kAllocation) || (is_view && call.depth > 0))) {
    for (const Value& result : call.results) {
      if (result.kind != Kind::Tensor || result.tensor.storage == 0) continue;
      if (op.is(Op::kAllocation)) {
        storages_.note_allocation(result.tensor);
      } else if (storages_.has_usable_stats(result.tensor)) {
        storages_.note_view(result.tensor, 0, /*is_node=*/false);
      }
    }
    return std::nullopt;
  }
  if (!call.raised && !op.is(Op::kView) &&
      (op.is(Op::kDelegates) || passes_results_on(thread, call)))
    return std::nullopt;

  Node node = begin_node(call);
  node.reads = call.raised || model::hands_values_to_program(call);
  node.raised = call.raised;
  if (call.raised) {
    node.results.push_back({number_state({.kind = Kind::Word, .text = "raised"})});
    node.results[0].state->sketch.reset();
    node.results[0].state->size = -1;
  } else {
    add_results(node, call);
  }
  if (node.results.empty() && evidence_ != Evidence::Ops) return std::nullopt;
  return node;
}

// A custom op whose results were made by the ops inside it.
bool NodeStream::passes_results_on(const Thread& thread, const Call& call) const {
  return !call.op->is(Op::kTorchKernel) && thread.newest_node > call.index &&
         std::ranges::all_of(call.results, [&](const Value& result) {
           return result.kind != Kind::Tensor || !storages_.has_usable_stats(result.tensor) ||
                  storages_.holds(result.tensor, *storages_.describe(result.tensor, 0));
         });
}

Node NodeStream::begin_node(const Call& call) {
  Node node;
  node.id = CallId::of(call);
  node.op = call.op;
  node.site = call.where.site;
  node.step = call.where.step;
  node.phase = call.where.phase;
  node.counting = call.where.counting;
  node.label = call.where.label;
  node.name = hash_of(plain_name(call.op->name.text()));
  const Symbol file = node.site->file;
  if (file.id() >= file_names_.size()) file_names_.resize(2 * size_t{file.id()} + 1);
  uint64_t& file_name = file_names_[file.id()];
  if (file_name == 0) file_name = hash_of(file.text().substr(file.text().rfind('/') + 1));
  node.line = combine(file_name, node.site->line);
  node.draws_random_numbers = model::draws_random_numbers(call);
  for (const Value& argument : call.arguments) {
    const bool is_tensor = argument.kind == Kind::Tensor;
    if (call.op->is(Op::kBringsData)) break;
    if (call.is_opaque_argument(argument)) continue;
    if (is_tensor && !model::is_input(call, argument)) {
      if (argument.tensor.is_new) storages_.note_allocation(argument.tensor);
      continue;
    }
    // zeros_like takes only the shape of its tensor, and view_as that of its second.
    const bool gives_only_its_shape =
        call.op->has(Fact::IgnoresValues) ||
        (call.op->is(Op::kView) && call.results.size() == 1 && !node.inputs.empty());
    if (is_tensor && !gives_only_its_shape) {
      const StatePtr& input = node.inputs.emplace_back(storages_.read(argument.tensor));
      if (input->is_weight()) node.weight = input->parameter;
    }
    const bool is_source_line = argument.kind == Kind::String && call.op->is(Op::kCompiled);
    // An item's arguments must equal those of the op in a loop, which has no lists.
    const bool is_item_list = argument.kind == Kind::List && call.op->has(Fact::ByItem);
    if (!is_source_line && !is_item_list)
      node.arguments = combine(node.arguments, hash_of(argument));
  }
  const Call* outermost = run_.outermost(call);
  node.settings = settings_of(call, *(outermost != nullptr ? outermost : &call)->op, node);
  return node;
}

bool NodeStream::has_unwritten_end(const Call& call, size_t result) {
  // Without the offsets' values, it is taken to have one.
  const auto last_offset = [this](const TensorInfo& offsets) -> double {
    const StatePtr state = storages_.read(offsets);
    return state->norm >= 0 ? state->max : state->stored().max;
  };
  return call.op->has(Fact::StopsAtLastOffset) &&
         model::unwritten_end_of(call, result, last_offset).has_value();
}

void NodeStream::add_results(Node& node, const Call& call) {
  const Op& op = *call.op;
  uint64_t derived = combine(node.name, node.arguments);
  for (const StatePtr& input : node.inputs) derived = combine(derived, input->fingerprint);
  if (op.has(Fact::Clones) && !node.inputs.empty()) derived = node.inputs[0]->fingerprint;

  for (size_t position = 0; position < call.results.size(); ++position) {
    const Value& result = call.results[position];
    if (call.is_opaque_result(position)) {
      if (model::has_storage(result) &&
          !model::ArgumentStorages(call).contains(result.tensor.storage))
        storages_.forget(result.tensor);
      continue;
    }
    if (result.kind == Kind::Float || result.kind == Kind::Int || result.kind == Kind::Bool) {
      node.results.push_back({number_state(result)});
      node.results.back().state->producer = node.producer();
    }
    if (result.kind != Kind::Tensor) continue;
    const TensorInfo& tensor = result.tensor;
    if (node.device.empty()) node.device = tensor.device;
    for (const int64_t extent : tensor.shape) node.shapes = combine(node.shapes, extent);
    if (op.is(Op::kView) && !op.is(Op::kBringsData)) {
      node.results.push_back({storages_.note_view(tensor, derived, /*is_node=*/true)});
    } else {
      StatePtr state = storages_.describe(tensor, derived);
      state->source = op.is(Op::kBringsData)   ? TensorState::Source::Outside
                      : op.is(Op::kCollective) ? TensorState::Source::Received
                                               : TensorState::Source::Computed;
      state->producer = node.producer();
      state->cancelled = cancelled_terms(node, *state);
      node.results.push_back(
          storages_.write(tensor, std::move(state), tensor.written && !op.is(Op::kOverwrites)));
      if (has_unwritten_end(call, position)) storages_.note_unwritten_part(tensor);
    }
    derived = combine(derived, 1);
  }
  if (evidence_ == Evidence::Ops) node.values = node.name;
}

}  // namespace simple_trace::diff
