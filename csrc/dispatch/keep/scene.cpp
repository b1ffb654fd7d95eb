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

}  // namespace

Exhibit Scene::to_exhibit() && {
  Exhibit exhibit;
  exhibit.lacks_arguments = arguments.list_losses(exhibit.remarks);
  exhibit.second_run_helps = std::ranges::any_of(arguments.pieces, [](const Picture::Piece& piece) {
    return !piece.why_lost.empty() || piece.is_from_after;
  });

  Picture::Node tensors{.kind = Picture::Node::Kind::List};
  list_tensors(arguments.root, tensors);
  circumstances.root.items.push_back({.plain = "tensors"});
  circumstances.root.items.push_back(std::move(tensors));

  exhibit.files = {torch_file("inputs.pt", std::make_shared<Picture>(std::move(arguments))),
                   torch_file("context.pt", std::make_shared<Picture>(std::move(circumstances)))};
  if (module_inputs) {
    exhibit.remarks.push_back("model_inputs.pt has the inputs of " +
                              module_inputs->root.items[1].plain.toStringRef());
    module_inputs->list_losses(exhibit.remarks);
    exhibit.files.push_back(torch_file("model_inputs.pt", module_inputs));
  } else if (is_in_module) {
    exhibit.remarks.emplace_back(
        "the model's inputs are missing, because its call was not seen or is too long ago");
  }
  if (is_transformed)
    exhibit.remarks.emplace_back(
        "it ran under a transform or a dispatch mode, which a replay does not restore");
  return exhibit;
}

}  // namespace simple_trace::dispatch
