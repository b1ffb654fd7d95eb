#include "capture/collectors/dumps/torch_file.h"

#include <caffe2/serialize/inline_container.h>

#include <algorithm>
#include <bit>

#include "capture/describe/describer.h"
#include "capture/describe/tensor_memory.h"

namespace simple_trace::capture {
namespace {

// Writes protocol 2 of Python's pickle. torch's own C++ pickler will not do: weights_only refuses
// its lists and dicts, and it names storage classes that the newer dtypes lack.
class Pickler {
 public:
  explicit Pickler(const TensorSnapshot& snapshot) : snapshot_(snapshot) {}

  std::string pickle() && {
    out_ = "\x80\x02";
    add(snapshot_.root);
    return std::move(out_ += '.');
  }

 private:
  using Node = TensorSnapshot::Node;

  template <class Number>
  void raw(Number number) {
    out_.append(reinterpret_cast<const char*>(&number), sizeof(number));
  }
  void integer(int64_t number) {
    out_ += "\x8a\x08";
    raw(number);
  }
  void real(double number) {
    out_ += 'G';
    raw(__builtin_bswap64(std::bit_cast<uint64_t>(number)));
  }
  void boolean(bool value) { out_ += value ? '\x88' : '\x89'; }
  void text(std::string_view letters) {
    out_ += 'X';
    raw(static_cast<uint32_t>(letters.size()));
    out_ += letters;
  }
  void global(std::string_view module, std::string_view name) {
    out_ += c10::str('c', module, '\n', name, '\n');
  }
  template <class AddItems>
  void tuple(const AddItems& add_items) {
    out_ += '(';
    add_items();
    out_ += 't';
  }
  template <class AddArguments>
  void call(std::string_view module, std::string_view function, const AddArguments& add_arguments) {
    global(module, function);
    tuple(add_arguments);
    out_ += 'R';
  }
  void integers(c10::IntArrayRef numbers) {
    tuple([&] {
      for (const int64_t number : numbers) integer(number);
    });
  }
  void dtype(c10::ScalarType type) { global("torch", dtype_name(type).text()); }
  void items(const Node& node) {
    for (const Node& item : node.items) add(item);
  }

  void add(const Node& node) {
    switch (node.kind) {
      case Node::Kind::Plain: return plain(node.plain);
      case Node::Kind::Dtype: return dtype(node.dtype);
      case Node::Kind::Tuple: return tuple([&] { items(node); });
      case Node::Kind::Dense: return has_values(node) ? dense(node) : meta(node, node.strides);
      case Node::Kind::Sparse: return sparse(node);
      default:
        out_ += node.kind == Node::Kind::List ? "](" : "}(";
        items(node);
        out_ += node.kind == Node::Kind::List ? 'e' : 'u';
    }
  }

  void plain(const c10::IValue& value) {
    if (value.isBool()) return boolean(value.toBool());
    if (value.isInt()) return integer(value.toInt());
    if (value.isDouble()) return real(value.toDouble());
    if (value.isString()) return text(value.toStringRef());
    // torch.device() would refuse the name of a backend that is not loaded.
    if (value.isDevice() && value.toDevice().is_privateuseone())
      return text(value.toDevice().str());
    if (value.isDevice()) return call("torch", "device", [&] { text(value.toDevice().str()); });
    if (!value.isComplexDouble()) return out_.push_back('N');
    call("builtins", "complex", [&, number = value.toComplexDouble()] {
      real(number.real());
      real(number.imag());
    });
  }

  [[nodiscard]] bool has_values(const Node& node) const {
    return node.piece != Node::kNoPiece && snapshot_.pieces[node.piece].why_lost.empty();
  }

  void dense(const Node& node) {
    const ByteRange& range = snapshot_.pieces[node.piece].range;
    const bool is_empty = std::ranges::count(node.sizes, 0) > 0;
    call("torch._utils", "_rebuild_tensor_v3", [&] {
      tuple([&] {
        text("storage");
        global("torch.storage", "UntypedStorage");
        text(std::to_string(node.piece));
        text("cpu");
        integer(static_cast<int64_t>(range.size()));
      });
      out_ += 'Q';
      integer(is_empty ? 0
                       : static_cast<int64_t>((node.first_byte - range.first) /
                                              c10::elementSize(node.dtype)));
      integers(node.sizes);
      integers(node.strides);
      boolean(false);
      call("collections", "OrderedDict", [] {});
      dtype(node.dtype);
      out_ += "}(";
      for (const auto& [flag, is_set] :
           {std::pair("conj", node.is_conj), std::pair("neg", node.is_neg)}) {
        if (!is_set) continue;
        text(flag);
        boolean(true);
      }
      out_ += 'u';
    });
  }

  void meta(const Node& node, c10::IntArrayRef strides) {
    call("torch._utils", "_rebuild_meta_tensor_no_storage", [&] {
      dtype(node.dtype);
      integers(node.sizes);
      integers(strides);
      boolean(false);
    });
  }

  void sparse(const Node& node) {
    if (!std::ranges::all_of(node.items, [&](const Node& part) { return has_values(part); }))
      return meta(node, std::vector<int64_t>(node.sizes.size()));
    call("torch._utils", "_rebuild_sparse_tensor", [&] {
      call("torch.serialization", "_get_layout",
           [&] { text(c10::str("torch.", layout_name(node.layout).text())); });
      tuple([&] {
        items(node);
        integers(node.sizes);
        if (node.plain.isBool()) plain(node.plain);
      });
    });
  }

  const TensorSnapshot& snapshot_;
  std::string out_;
};

void with_piece_bytes(const TensorSnapshot::Piece& piece,
                      const std::function<void(std::string_view)>& use) {
  if (piece.copy) return with_bytes(*piece.copy, use);
  if (!piece.borrowed) return use(std::string(piece.range.size(), '\0'));
  const c10::Storage& storage = piece.borrowed->storage;
  if (storage.device_type() == c10::kCPU && is_torchs_memory(storage))
    return use({static_cast<const char*>(storage.data()) + piece.range.first, piece.range.size()});
  with_bytes(*copy_bytes(storage, piece.range, CopyTo::Host), use);
}

// A piece begins at a cache line, and may lie around several tensors. What is in none of them is
// the program's other data.
void with_only_spans(std::string_view bytes, size_t first, std::span<const ByteRange> spans,
                     const std::function<void(std::string_view)>& use) {
  if (spans.size() == 1 && spans[0].size() == bytes.size()) return use(bytes);
  std::string kept(bytes.size(), '\0');
  for (const ByteRange& span : spans)
    bytes.copy(&kept[span.first - first], span.size(), span.first - first);
  use(kept);
}

void write_archive(const TensorSnapshot& snapshot, const DumpFiles::Sink& sink) {
  // The writer would throw again from its destructor, so it must never see the sink fail.
  std::exception_ptr failure;
  caffe2::serialize::PyTorchStreamWriter archive([&](const void* bytes, size_t size) {
    try {
      if (!failure) sink({static_cast<const char*>(bytes), size});
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    return size;
  });
  const auto add = [&](const std::string& name, std::string_view bytes) {
    if (!failure) archive.writeRecord(name, bytes.data(), bytes.size());
  };
  const auto spans = snapshot.spans();
  add("data.pkl", Pickler(snapshot).pickle());
  for (size_t i = 0; i < snapshot.pieces.size(); ++i) {
    if (!snapshot.pieces[i].why_lost.empty()) continue;
    with_piece_bytes(snapshot.pieces[i], [&](std::string_view bytes) {
      with_only_spans(bytes, snapshot.pieces[i].range.first, spans[i],
                      [&](std::string_view kept) { add("data/" + std::to_string(i), kept); });
    });
  }
  archive.writeEndOfFile();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

DumpFiles::File torch_file(std::string name, std::shared_ptr<const TensorSnapshot> snapshot) {
  const size_t size = snapshot->bytes();
  return {std::move(name), size, [snapshot = std::move(snapshot)](const DumpFiles::Sink& sink) {
            write_archive(*snapshot, sink);
          }};
}

}  // namespace simple_trace::capture
