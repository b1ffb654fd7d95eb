#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "capture/collectors/dumps/copies.h"
#include "event/dump_store.h"

namespace simple_trace::capture {

// Some nested values as they were at one moment. It refers to no tensor, because autograd behaves
// differently when a gradient has another owner.
class TensorSnapshot {
 public:
  // One of the program's storages. Snapshots share it, so that one write can take it from them all.
  struct BorrowedStorage {
    c10::Storage storage;
    const void* data = nullptr;  // FSDP frees a storage's memory and gives it more, with no op
  };

  // The bytes of one storage that the tensors use. If neither borrowed nor copied, they are zeros.
  struct Piece {
    ByteRange range;
    std::string owner;  // the first argument that lies in it
    std::shared_ptr<BorrowedStorage> borrowed{};
    std::shared_ptr<const Copy> copy{};
    std::string why_lost{};
    bool is_parameter = false;
    bool is_from_after = false;  // the op has written to it

    void lose(std::string why) { *this = {range, owner, nullptr, nullptr, std::move(why)}; }
  };

  struct Node {
    enum class Kind : uint8_t { Plain, Dtype, List, Tuple, Dict, Dense, Sparse };
    static constexpr size_t kNoPiece = SIZE_MAX;

    Kind kind = Kind::Plain;
    c10::IValue plain{};  // None, a number, text or a device; for a sparse tensor, is it coalesced
    // In a dict, each key is followed by its value. A sparse tensor has its parts here.
    std::vector<Node> items{};
    c10::ScalarType dtype = c10::ScalarType::Undefined;
    c10::Layout layout = c10::kStrided;
    c10::Device device = c10::kCPU;
    c10::DimVector sizes{};
    c10::DimVector strides{};
    size_t first_byte = 0;  // in its storage
    size_t piece = kNoPiece;
    bool is_conj = false;
    bool is_neg = false;
    std::string_view history{};  // what autograd knows of it; see replay.py

    static Node of(c10::ScalarType dtype) { return {.kind = Kind::Dtype, .dtype = dtype}; }
    [[nodiscard]] bool is_tensor() const { return kind == Kind::Dense || kind == Kind::Sparse; }
  };

  // Adds an entry to the root.
  void add(std::string key, Node value) {
    root.items.push_back({.plain = std::move(key)});
    root.items.push_back(std::move(value));
  }
  // A node for the root, whose storages are borrowed. `owner` names the value in remarks.
  Node node_of(const c10::IValue& value, std::string_view owner);
  // A placeholder for a value that cannot be saved, which gets a remark.
  Node unsaved(std::string_view owner, const std::string& kind_of_value);
  // The piece that a tensor of this storage has got from node_of(), or null.
  Piece* piece_of(const c10::StorageImpl* storage);

  // Cuts each list of the root that has one entry for each item down to this item's.
  void select(Item item);
  // Gives up the largest pieces until the rest take at most this much.
  void shrink_to(size_t most_bytes, std::string_view why);
  // Replaces each borrowed storage with a copy. A piece that cannot be copied is lost.
  void copy_borrowed(CopyTo target);

  [[nodiscard]] size_t bytes() const;
  // For each piece, the ranges from its tensors' first elements to their last.
  [[nodiscard]] std::vector<std::vector<ByteRange>> spans() const;
  // Adds a remark for each value that is missing. Returns whether any is.
  bool list_losses(std::vector<std::string>& remarks) const;

  Node root{.kind = Node::Kind::Dict};
  std::vector<Piece> pieces;

 private:
  Node tensor_node(const at::Tensor& tensor, std::string_view owner);

  std::unordered_map<const c10::StorageImpl*, size_t> piece_numbers_;
  std::vector<std::string> unsaved_;  // remarks on values that have no piece
};

}  // namespace simple_trace::capture
