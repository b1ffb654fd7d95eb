#include "tree/entry.h"

#include <bit>
#include <cctype>

#include "event/digest.h"
#include "tree/op_line.h"

namespace simple_trace::tree {
namespace {

void mix_in(uint64_t& hash, uint64_t word) {
  hash = extend_hash(hash + Digest::kOfNothing, word);
}

class OpHasher {
 public:
  OpHasher(Hashes& hashes, const Where& where)
      : hashes_(hashes),
        is_in_module_(!where.site->module.empty()),
        is_update_(where.phase == Phase::Optimizer) {}

  void add(uint64_t word, bool may_vary = false) {
    mix_in(hashes_.exact, word);
    if (!may_vary) mix_in(hashes_.loose, word);
  }
  void add(Symbol symbol) { add(symbol.id()); }
  void add(std::string_view text) { add(std::hash<std::string_view>{}(text)); }

  // The number that an op returns is a value like any in a tensor.
  void add_result(const Value& value) {
    add(static_cast<uint64_t>(value.kind) << 8 | non_finite_in(value));
    if (value.kind == Value::Kind::Tensor) add_tensor(value.tensor);
  }

  void add_argument(const Value& value) {
    using enum Value::Kind;
    if (value.kind == Int) return add(value.integer, !value.name.empty() || !is_in_module_);
    add_result(value);
    if (value.kind == Bool) add(value.integer);
    if (value.kind == Word || value.kind == String) add(value.text);
    if (value.kind != Float) return;
    const auto bits = std::bit_cast<uint64_t>(value.real);
    is_update_ ? mix_in(hashes_.rates, bits) : add(bits, /*may_vary=*/true);
  }

 private:
  void add_tensor(const TensorInfo& tensor) {
    for (const Symbol symbol : {tensor.dtype, tensor.device, tensor.form, tensor.placements})
      add(symbol);
    for (const int64_t size : tensor.shape) add(size, !is_in_module_);
  }

  Hashes& hashes_;
  bool is_in_module_;
  bool is_update_;
};

}  // namespace

void Entry::finish_op() {
  const Call& call = whole.call;
  OpHasher hasher(hashes, call.where);
  hasher.add(call.op->name);
  hasher.add(call.where.site->file);
  hasher.add(uint64_t(call.where.site->line) << 8 | static_cast<uint64_t>(call.where.phase) << 3 |
             uint64_t{call.fell_back_to_cpu} << 2 | uint64_t{call.raised} << 1 |
             uint64_t{whole.returned});
  hasher.add(call.error);
  for (const Value& argument : call.arguments) hasher.add_argument(argument);
  for (const Value& result : call.results) {
    hasher.add_result(result);
    const unsigned found = non_finite_in(result);
    troubles |= ((found & kNan) != 0 ? kHasNan : 0) | ((found & kPlusInf) != 0 ? kHasInf : 0);
  }
  if (call.failed() || (!whole.returned && !call.raised)) troubles |= kHasFailure;
  for (const EntryPtr& inner : nested) {
    mix_in(hashes.exact, inner->hashes.exact);
    mix_in(hashes.loose, inner->hashes.loose);
  }
}

void Entry::add_name(std::string_view name) {
  mix_in(hashes.exact, std::hash<std::string_view>{}(name));
  for (const char letter : name) {
    if (std::isdigit(letter & 0xff) == 0) mix_in(hashes.loose, letter);
  }
}

}  // namespace simple_trace::tree
