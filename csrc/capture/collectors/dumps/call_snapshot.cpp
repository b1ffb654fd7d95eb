#include "capture/collectors/dumps/call_snapshot.h"

#include <algorithm>

#include "capture/collectors/dumps/torch_file.h"

namespace simple_trace::capture {
namespace {

// What torch.load() does not restore, for each tensor in turn.
void list_tensors(const TensorSnapshot::Node& node, TensorSnapshot::Node& list) {
  if (node.is_tensor()) {
    list.items.push_back({.kind = TensorSnapshot::Node::Kind::Tuple,
                          .items = {{.plain = node.device}, {.plain = std::string(node.history)}}});
    return;
  }
  for (const TensorSnapshot::Node& item : node.items) list_tensors(item, list);
}

// replay.py reads these.
TensorSnapshot context_for(const OpContext& given, const TensorSnapshot& arguments) {
  using Node = TensorSnapshot::Node;
  TensorSnapshot context;
  context.add("grad", {.plain = given.grad});
  context.add("inference", {.plain = given.inference});
  context.add("deterministic", {.plain = given.deterministic});
  context.add("default_dtype", Node::of(given.default_dtype));
  if (given.autocast_dtype) {
    context.add("autocast_device",
                {.plain = c10::DeviceTypeName(given.device_type, /*lower_case=*/true)});
    context.add("autocast_dtype", Node::of(*given.autocast_dtype));
  }
  if (given.random_state.defined()) {
    context.add("random_device", {.plain = given.random_device});
    context.add("random_state", context.node_of(given.random_state, "the random state"));
  }
  Node settings{.kind = Node::Kind::List};
  for (const auto& [setter, values] : given.settings) {
    Node& call =
        settings.items.emplace_back(Node{.kind = Node::Kind::Tuple, .items = {{.plain = setter}}});
    for (const c10::IValue& value : values) call.items.push_back({.plain = value});
  }
  context.add("settings", std::move(settings));
  Node tensors{.kind = Node::Kind::List};
  list_tensors(arguments.root, tensors);
  context.add("tensors", std::move(tensors));
  return context;
}

}  // namespace

DumpFiles CallSnapshot::to_dump_files() && {
  DumpFiles dump_files;
  dump_files.lacks_arguments = arguments.list_losses(dump_files.remarks);
  dump_files.second_run_helps =
      std::ranges::any_of(arguments.pieces, [](const TensorSnapshot::Piece& piece) {
        return !piece.why_lost.empty() || piece.is_from_after;
      });

  TensorSnapshot context = context_for(op_context, arguments);
  dump_files.files = {
      torch_file("inputs.pt", std::make_shared<TensorSnapshot>(std::move(arguments))),
      torch_file("context.pt", std::make_shared<TensorSnapshot>(std::move(context)))};
  if (module_inputs) {
    dump_files.remarks.push_back("model_inputs.pt has the inputs of " +
                                 module_inputs->root.items[1].plain.toStringRef());
    module_inputs->list_losses(dump_files.remarks);
    dump_files.files.push_back(torch_file("model_inputs.pt", module_inputs));
  } else if (is_in_module) {
    dump_files.remarks.emplace_back(
        "the model's inputs are missing, because its call was not seen or is too long ago");
  }
  if (op_context.is_transformed)
    dump_files.remarks.emplace_back(
        "it ran under a transform or a dispatch mode, which a replay does not restore");
  return dump_files;
}

}  // namespace simple_trace::capture
