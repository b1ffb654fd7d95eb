#include "recording/value_codec.h"

#include <algorithm>

#include "recording/format.h"

namespace simple_trace::recording {
namespace {

using Kind = Value::Kind;

constexpr uint64_t kEndOfList = 8;
constexpr uint64_t kFloatOperand = 9;
constexpr uint64_t kNamed = 16;
static_assert(static_cast<uint64_t>(Kind::List) == 7, "the format numbers the kinds as Kind does");

enum TensorFlag : uint8_t {
  kStrided = 1,
  kFillsStorage = 2,
  kTrainable = 4,
  kWritten = 8,
  kNew = 16,
  kInGraph = 32,
  kPlaced = 64
};
enum StatsFlag : uint8_t {
  kSummary = 1,
  kHash = 2,
  kSketch = 4,
  kUncounted = 8,
  kUnwritten = 16,
  kGap = 32,
  kBox = 64,
  kTouched = 128
};

uint64_t flags_of(const TensorInfo& tensor) {
  return (tensor.strides.empty() ? 0 : kStrided) | (tensor.fills_storage ? kFillsStorage : 0) |
         (tensor.trainable ? kTrainable : 0) | (tensor.written ? kWritten : 0) |
         (tensor.is_new ? kNew : 0) | (tensor.in_graph ? kInGraph : 0) |
         (tensor.placements.empty() ? 0 : kPlaced);
}

void encode_tensor(ByteWriter& out, const TensorInfo& tensor) {
  const bool strided = !tensor.strides.empty();
  out.number(flags_of(tensor));
  out.number(tensor.dtype.id());
  out.number(tensor.device.id());
  out.number(tensor.form.id());
  if (!tensor.placements.empty()) out.number(tensor.placements.id());
  out.signed_number(tensor.offset);
  const size_t rank = std::min(tensor.shape.size(), kMaxDimensions);
  out.number(rank);
  for (size_t d = 0; d < rank; ++d) {
    out.signed_number(tensor.shape[d]);
    if (strided) out.signed_number(tensor.strides[d]);
  }
}

void decode_tensor(ByteReader& in, const Definitions<Symbol>& symbols, const Operand& operand,
                   TensorInfo& tensor) {
  tensor.storage = operand.number;
  tensor.parameter = operand.parameter;
  tensor.role = operand.role;
  const uint64_t flags = in.number();
  tensor.fills_storage = (flags & kFillsStorage) != 0;
  tensor.trainable = (flags & kTrainable) != 0;
  tensor.in_graph = (flags & kInGraph) != 0;
  tensor.written = (flags & kWritten) != 0;
  tensor.is_new = (flags & kNew) != 0;
  tensor.dtype = symbols.at(in.number());
  tensor.device = symbols.at(in.number());
  tensor.form = symbols.at(in.number());
  if ((flags & kPlaced) != 0) tensor.placements = symbols.at(in.number());
  tensor.offset = in.signed_number();
  for (uint64_t rank = in.number_up_to(kMaxDimensions); rank > 0; --rank) {
    tensor.shape.push_back(in.signed_number());
    if ((flags & kStrided) != 0) tensor.strides.push_back(in.signed_number());
  }
}

void encode_summary(ByteWriter& out, const stats::Summary& summary) {
  for (const double real : {summary.norm, summary.min, summary.max, summary.mean}) out.real(real);
  for (const int64_t count : {summary.nan, summary.posinf, summary.neginf}) out.number(count);
}

stats::Summary decode_summary(ByteReader& in, bool uncounted) {
  const auto count = [&] { return static_cast<int64_t>(in.number_up_to(INT64_MAX / 4)); };
  return {in.real(), in.real(), in.real(), in.real(), count(), count(), count(), uncounted};
}

void encode_box(ByteWriter& out, const stats::Box& box) {
  out.number(box.size());
  for (const auto& [first, last] : box) {
    out.number(first);
    out.number(last);
  }
}

std::shared_ptr<stats::Box> decode_box(ByteReader& in) {
  const auto index = [&] { return static_cast<int64_t>(in.number_up_to(INT64_MAX - 1)); };
  auto box = std::make_shared<stats::Box>(in.number_up_to(kMaxDimensions));
  for (stats::Extent& extent : *box) extent = {index(), index()};
  return box;
}

}  // namespace

EncodedValues encode_values(ByteWriter& out, const Values& values, size_t budget) {
  int64_t items_left = 0;
  size_t tensors = 0;
  size_t floats = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (out.size() + floats * sizeof(double) > budget) {
      out.number(static_cast<uint64_t>(Kind::Word));
      out.text("...");
      return {i, tensors + floats};
    }
    const Value& value = values[i];
    const auto tag = value.kind == Kind::Float ? kFloatOperand : static_cast<uint64_t>(value.kind);
    out.number(tag | (value.name.empty() ? 0 : kNamed));
    if (!value.name.empty()) out.number(value.name.id());
    switch (value.kind) {
      case Kind::None: break;
      case Kind::Bool:
      case Kind::Int: out.signed_number(value.integer); break;
      case Kind::Float: ++floats; break;
      case Kind::Word:
      case Kind::String: out.text(value.text); break;
      case Kind::Tensor:
        encode_tensor(out, value.tensor);
        ++tensors;
        break;
      case Kind::List: items_left = value.integer + 1; break;
    }
    if (--items_left == 0) out.number(kEndOfList);
  }
  return {values.size(), tensors + floats};
}

void digest_values(const Values& values, Digest& out) {
  uint64_t hash = Digest::kOfNothing;
  const auto add = [&hash](uint64_t word) { hash = extend_hash(hash, word); };
  out.operands.clear();
  // A symbol's address is nearer to hand than its id, and leaves the top bits free.
  const auto with = [](Symbol symbol, uint64_t small) {
    return std::bit_cast<uintptr_t>(symbol) ^ (small << 48);
  };
  add(values.size());
  for (const Value& value : values) {
    add(with(value.name, static_cast<uint64_t>(value.kind) + 1));
    if (const TensorInfo& tensor = value.tensor; value.kind == Kind::Tensor) {
      add(with(tensor.dtype, flags_of(tensor)));
      add(with(tensor.device, tensor.shape.size()));
      add(tensor.offset);
      if (!tensor.form.empty())
        hash = extend_hash(hash, with(tensor.form, 0), with(tensor.placements, 0));
      for (const int64_t size : tensor.shape) add(size);
      for (const int64_t stride : tensor.strides) add(stride);
      out.operands.push_back({tensor.storage, tensor.parameter, tensor.role});
    } else if (value.kind == Kind::Float) {
      out.operands.push_back({std::bit_cast<uint64_t>(value.real)});
    } else if (value.kind == Kind::Word || value.kind == Kind::String) {
      add(XXH3_64bits(value.text.data(), value.text.size()));
    } else if (value.kind != Kind::None) {
      add(value.integer);
    }
  }
  out.hash = hash;
}

[[gnu::flatten]] void decode_values(ByteReader in, const Definitions<Symbol>& symbols,
                                    std::span<const Operand> operands, Values& out) {
  constexpr size_t kNoList = SIZE_MAX;
  size_t list = kNoList;
  size_t taken = 0;
  const auto next_operand = [&] { return taken < operands.size() ? operands[taken++] : Operand{}; };
  out.clear();
  while (!in.empty()) {
    const uint64_t tag = in.number();
    if (tag == kEndOfList) {
      list = kNoList;
      continue;
    }
    const bool is_operand = (tag & ~kNamed) == kFloatOperand;
    if (!is_operand && (tag & ~kNamed) >= kEndOfList) throw Malformed();
    const auto kind = is_operand ? Kind::Float : static_cast<Kind>(tag & ~kNamed);
    if (kind == Kind::List && list != kNoList) throw Malformed();
    const Symbol name = (tag & kNamed) != 0 ? symbols.at(in.number()) : Symbol();
    if (list != kNoList) ++out[list].integer;
    Value& value = out.add(kind, name);
    switch (kind) {
      case Kind::None: break;
      case Kind::Bool:
      case Kind::Int: value.integer = in.signed_number(); break;
      case Kind::Float:
        value.real = is_operand ? std::bit_cast<double>(next_operand().number) : in.real();
        break;
      case Kind::Word:
      case Kind::String: value.text = in.bytes(in.number_up_to(kMaxTextLength)); break;
      case Kind::Tensor: decode_tensor(in, symbols, next_operand(), value.tensor); break;
      case Kind::List:
        value.integer = 0;
        list = out.size() - 1;
        break;
    }
  }
}

void decode_names(ByteReader in, const Definitions<Symbol>& symbols, Values& values) {
  while (!in.empty()) {
    const uint64_t position = in.number();
    if (position >= values.size()) throw Malformed();
    values[position].tensor.parameter = symbols.at(in.number());
    values[position].tensor.role = symbols.at(in.number());
  }
}

void encode_stats(ByteWriter& out, const stats::TensorStats& stats) {
  const auto& either = stats.unwritten ? stats.unwritten : stats.any_summary();
  const bool has_box = stats.box && stats.box->size() <= kMaxDimensions;
  out.number((has_box ? kBox : 0) | (stats.summary ? kSummary : 0) | (stats.hash ? kHash : 0) |
             (stats.sketch ? kSketch : 0) | (either && either->uncounted ? kUncounted : 0) |
             (stats.unwritten ? kUnwritten : 0) | (stats.gap != stats::Gap::None ? kGap : 0) |
             (stats.touched ? kTouched : 0));
  if (stats.summary) encode_summary(out, *stats.summary);
  if (stats.hash) out.word(*stats.hash);
  if (stats.sketch)
    out.bytes({reinterpret_cast<const char*>(stats.sketch->data()), sizeof(stats::Sketch)});
  if (stats.unwritten) encode_summary(out, *stats.unwritten);
  if (stats.gap != stats::Gap::None) out.number(static_cast<uint64_t>(stats.gap));
  if (has_box) encode_box(out, *stats.box);
  if (stats.touched) encode_summary(out, *stats.touched);
}

stats::TensorStats decode_stats(ByteReader& in) {
  const uint64_t flags = in.number();
  stats::TensorStats stats;
  if ((flags & kSummary) != 0) stats.summary = decode_summary(in, (flags & kUncounted) != 0);
  if ((flags & kHash) != 0) stats.hash = in.word();
  if ((flags & kSketch) != 0)
    std::memcpy(stats.sketch.emplace().data(), in.bytes(sizeof(stats::Sketch)).data(),
                sizeof(stats::Sketch));
  if ((flags & kUnwritten) != 0) stats.unwritten = decode_summary(in, (flags & kUncounted) != 0);
  if ((flags & kGap) != 0) {
    const uint64_t gap = in.number();
    const bool is_known = gap <= static_cast<uint64_t>(stats::Gap::MemoryGone);
    stats.gap = is_known ? static_cast<stats::Gap>(gap) : stats::Gap::Unreadable;
  }
  if ((flags & kBox) != 0) stats.box = decode_box(in);
  if ((flags & kTouched) != 0) {
    stats.touched = decode_summary(in, (flags & kUncounted) != 0);
    stats.touched->is_partial = true;
  }
  return stats;
}

void decode_rows(ByteReader in, std::shared_ptr<stats::Rows>& rows) {
  const uint64_t first = in.number();
  const size_t count = in.rest().size() / sizeof(stats::RowSums);
  if (first == 0) rows = std::make_shared<stats::Rows>();
  if (!rows || rows->size() != first || count == 0 || first + count > stats::kMostRows)
    return rows.reset();
  rows->resize(first + count);
  std::memcpy(rows->data() + first, in.rest().data(), count * sizeof(stats::RowSums));
}

}  // namespace simple_trace::recording
