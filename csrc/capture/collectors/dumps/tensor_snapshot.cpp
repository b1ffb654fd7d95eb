#include "capture/collectors/dumps/tensor_snapshot.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "base/text.h"
#include "capture/describe/describer.h"
#include "capture/describe/tensor_memory.h"

namespace simple_trace::capture {
namespace {

using Node = TensorSnapshot::Node;

constexpr size_t kMostLossesListed = 4;

// It reads only fields, because asking for a view's grad_fn may make an autograd node.
std::string_view history_of(const at::Tensor& tensor) {
  namespace autograd = torch::autograd;
  if (tensor.is_inference()) return "inference";
  if (!tensor.requires_grad()) return "";
  if (autograd_flags(tensor).is_trainable) return "leaf";
  const autograd::DifferentiableViewMeta* view = autograd::impl::get_view_autograd_meta(tensor);
  if (view == nullptr || !view->has_bw_view()) return "computed";
  if (view->get_creation_meta() == autograd::CreationMeta::MULTI_OUTPUT_NODE) return "one of views";
  if (view->get_creation_meta() == autograd::CreationMeta::NO_GRAD_MODE)
    return "view under no_grad";
  return autograd_flags(view->get_backward_view().base_).is_trainable ? "view of leaf" : "computed";
}

void mark_pieces(const Node& node, std::vector<bool>& is_used) {
  if (node.piece != Node::kNoPiece) is_used[node.piece] = true;
  for (const Node& item : node.items) mark_pieces(item, is_used);
}

void add_spans(const Node& node, std::vector<std::vector<ByteRange>>& spans) {
  for (const Node& item : node.items) add_spans(item, spans);
  if (node.piece == Node::kNoPiece || std::ranges::count(node.sizes, 0) > 0) return;
  const size_t bytes =
      at::detail::computeStorageNbytes(node.sizes, node.strides, c10::elementSize(node.dtype));
  spans[node.piece].push_back({node.first_byte, node.first_byte + bytes});
}

size_t bytes_of(const TensorSnapshot::Piece& piece) {
  return piece.why_lost.empty() ? piece.range.size() : 0;
}

}  // namespace

Node TensorSnapshot::node_of(const c10::IValue& value, std::string_view owner) {
  if (value.isTensor())
    return value.toTensor().defined() ? tensor_node(value.toTensor(), owner) : Node{};
  if (value.isList()) {
    Node list{.kind = Node::Kind::List};
    for (const c10::IValue& item : value.toListRef()) list.items.push_back(node_of(item, owner));
    return list;
  }
  if (value.isGenerator()) return {};  // its state is saved apart
  const bool is_plain_value = value.isNone() || value.isBool() || value.isInt() ||
                              value.isDouble() || value.isComplexDouble() || value.isString() ||
                              value.isDevice();
  return is_plain_value ? Node{.plain = value} : unsaved(owner, value.tagKind());
}

Node TensorSnapshot::tensor_node(const at::Tensor& tensor, std::string_view owner) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(impl);
  const auto* compressed = dynamic_cast<const at::SparseCsrTensorImpl*>(impl);
  if (!is_plain(tensor) && coo == nullptr && compressed == nullptr) {
    TensorInfo info;
    TensorDescriber().describe(tensor, info);
    return unsaved(owner, c10::str(info.form.text(), " tensor"));
  }
  if (c10::IValue number = wrapped_number(tensor); !number.isNone())
    return {.plain = std::move(number)};
  Node node{.kind = Node::Kind::Sparse,
            .dtype = tensor.scalar_type(),
            .layout = tensor.layout(),
            .device = tensor.device(),
            .sizes = c10::DimVector(tensor.sizes()),
            .history = history_of(tensor)};
  if (coo != nullptr) {
    node.plain = coo->coalesced();
    node.items = {tensor_node(coo->indices(), owner), tensor_node(coo->values(), owner)};
    return node;
  }
  if (compressed != nullptr) {
    node.items = {tensor_node(compressed->compressed_indices(), owner),
                  tensor_node(compressed->plain_indices(), owner),
                  tensor_node(compressed->values(), owner)};
    return node;
  }
  node.kind = Node::Kind::Dense;
  node.strides = c10::DimVector(tensor.strides());
  std::tie(node.is_conj, node.is_neg) = std::pair(tensor.is_conj(), tensor.is_neg());
  if (tensor.is_meta()) return node;
  if (!is_readable(tensor)) return unsaved(owner, "tensor without memory");
  const c10::Storage& storage = impl->unsafe_storage();
  const auto [number, is_new] =
      piece_numbers_.try_emplace(storage.unsafeGetStorageImpl(), pieces.size());
  if (is_new)
    pieces.push_back({{},
                      std::string(owner),
                      std::make_shared<BorrowedStorage>(BorrowedStorage{storage, storage.data()})});
  node.piece = number->second;
  node.first_byte = tensor.storage_offset() * tensor.itemsize();
  pieces[node.piece].range.add(ByteRange::of(tensor));
  pieces[node.piece].is_parameter |= node.history.ends_with("leaf");
  return node;
}

Node TensorSnapshot::unsaved(std::string_view owner, const std::string& kind_of_value) {
  std::string remark =
      c10::str(owner, " is missing, because a ", kind_of_value, " cannot be saved");
  if (std::ranges::count(unsaved_, remark) == 0) unsaved_.push_back(std::move(remark));
  return {.plain = c10::str("<", kind_of_value, ">")};
}

TensorSnapshot::Piece* TensorSnapshot::piece_of(const c10::StorageImpl* storage) {
  const auto found = piece_numbers_.find(storage);
  return found != piece_numbers_.end() ? &pieces[found->second] : nullptr;
}

void TensorSnapshot::select(Item item) {
  for (size_t i = 1; i < root.items.size(); i += 2) {
    Node& argument = root.items[i];
    if (argument.kind == Node::Kind::List && std::ssize(argument.items) == item.count)
      argument.items = {Node(argument.items[item.index])};
    // Such a tensor stands for a list of numbers.
    if (argument.kind == Node::Kind::Dense && argument.sizes == c10::DimVector{item.count} &&
        root.items[i - 1].plain.toStringRef() == "scalars") {
      argument.first_byte += item.index * argument.strides[0] * c10::elementSize(argument.dtype);
      argument.sizes = {1};
    }
  }
  std::vector<bool> is_used(pieces.size());
  mark_pieces(root, is_used);
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (!is_used[i]) pieces[i] = {};
  }
}

void TensorSnapshot::shrink_to(size_t most_bytes, std::string_view why) {
  for (size_t left = bytes(); left > most_bytes;) {
    Piece& largest = *std::ranges::max_element(pieces, {}, bytes_of);
    left -= bytes_of(largest);
    largest.lose(std::string(why));
  }
}

void TensorSnapshot::copy_borrowed(CopyTo target) {
  for (Piece& piece : pieces) {
    const std::shared_ptr<BorrowedStorage> borrowed = std::exchange(piece.borrowed, nullptr);
    if (!borrowed) continue;
    try {
      if (!borrowed->storage || borrowed->storage.data() != borrowed->data)
        throw std::runtime_error(
            "it was overwritten before the device had delivered its statistics");
      piece.copy = copy_bytes(borrowed->storage, piece.range, target);
    } catch (const std::exception& failure) {
      piece.lose(std::string(first_line(failure.what())));
    }
  }
}

size_t TensorSnapshot::bytes() const {
  size_t total = 0;
  for (const Piece& piece : pieces) total += bytes_of(piece);
  return total;
}

std::vector<std::vector<ByteRange>> TensorSnapshot::spans() const {
  std::vector<std::vector<ByteRange>> spans(pieces.size());
  add_spans(root, spans);
  return spans;
}

bool TensorSnapshot::list_losses(std::vector<std::string>& remarks) const {
  std::vector<std::string> losses;
  const auto add = [&](const std::string& loss) {
    if (losses.size() < kMostLossesListed && std::ranges::count(losses, loss) == 0)
      losses.push_back(loss);
  };
  for (const Piece& piece : pieces) {
    if (!piece.why_lost.empty())
      add(c10::str(piece.owner, " has no values, because ", piece.why_lost));
    if (piece.is_from_after) add(c10::str(piece.owner, " has the values that the op left in it"));
  }
  std::ranges::for_each(unsaved_, add);
  remarks.insert(remarks.end(), losses.begin(), losses.end());
  return !losses.empty();
}

}  // namespace simple_trace::capture
