#include "dispatch/keep/scene.h"

#include <algorithm>

#include "dispatch/keep/torch_file.h"

namespace simple_trace::dispatch {
namespace {

// What torch.load() does not restore, for each tensor in turn.
void list_tensors(const Picture::Node& node, Picture::Node& list) {
  if (node.is_tensor()) {
    list.items.push_back({.kind = Picture::Node::Kind::Tuple,
                          .items = {{.plain = node.device}, {.plain = std::string(node.history)}}});
    return;
  }
  for (const Picture::Node& item : node.items) list_tensors(item, list);
}

// replay.py reads these.
Picture context_for(const Circumstances& given, const Picture& arguments) {
  using Node = Picture::Node;
  Picture context;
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

Exhibit Scene::to_exhibit() && {
  Exhibit exhibit;
  exhibit.lacks_arguments = arguments.list_losses(exhibit.remarks);
  exhibit.second_run_helps = std::ranges::any_of(arguments.pieces, [](const Picture::Piece& piece) {
    return !piece.why_lost.empty() || piece.is_from_after;
  });

  Picture context = context_for(circumstances, arguments);
  exhibit.files = {torch_file("inputs.pt", std::make_shared<Picture>(std::move(arguments))),
                   torch_file("context.pt", std::make_shared<Picture>(std::move(context)))};
  if (module_inputs) {
    exhibit.remarks.push_back("model_inputs.pt has the inputs of " +
                              module_inputs->root.items[1].plain.toStringRef());
    module_inputs->list_losses(exhibit.remarks);
    exhibit.files.push_back(torch_file("model_inputs.pt", module_inputs));
  } else if (is_in_module) {
    exhibit.remarks.emplace_back(
        "the model's inputs are missing, because its call was not seen or is too long ago");
  }
  if (circumstances.is_transformed)
    exhibit.remarks.emplace_back(
        "it ran under a transform or a dispatch mode, which a replay does not restore");
  return exhibit;
}

}  // namespace simple_trace::dispatch
