#include "recording/block_encoder.h"

#include <algorithm>
#include <utility>

#include "recording/value_codec.h"
#include "trace/spelling.h"

namespace simple_trace::recording {

void BlockEncoder::start_block(int64_t time_ns) {
  ++block_;
  signature_count_ = 0;
  storages_ = {};
  where_ = {};
  time_ns_ = time_ns;
  next_index_ = 0;
  next_depth_ = 0;
}

void BlockEncoder::call_into(const Call& call) {
  begin_call(Record::Call, call, slot_size_ / 3);
}

void BlockEncoder::resume(const Call& call, size_t open_calls) {
  begin_call(Record::Resume, call, slot_size_ / 16 / open_calls);
}

void BlockEncoder::begin_call(Record kind, const Call& call, size_t budget) {
  if (const Where& where = call.where; where != where_) {
    define(*where.site);
    define(where.label);
    define(where.node);
    payload_.number(static_cast<uint64_t>(where.phase));
    payload_.number(where.step);
    for (const uint32_t id : {where.site->id, where.label.id(), where.node.id()})
      payload_.number(id);
    emit(Record::Where);
    where_ = where;
  }
  if (call.index != next_index_ || call.depth != next_depth_) {
    payload_.number(call.index);
    payload_.number(call.depth);
    emit(Record::Position);
  }
  next_index_ = call.index + 1;
  next_depth_ = call.depth + 1;

  define(*call.op);
  const size_t count = signature(call.op->id + 1, call.arguments, budget);
  payload_.signed_number(call.time_ns - time_ns_);
  time_ns_ = call.time_ns;
  storages(call.arguments, count);
  emit(kind);
}

void BlockEncoder::step_out(const Call& call) {
  if (!call.error.empty()) {
    payload_.bytes(prefix(call.error, kMaxTextLength));
    emit(Record::Error);
  }
  const size_t count = signature(0, call.results, slot_size_ / 3);
  payload_.number((call.raised ? kRaised : 0) | (call.fell_back_to_cpu ? kFellBack : 0));
  payload_.number(call.duration_ns + 1);
  if (call.duration_ns != kUntimed) time_ns_ = call.time_ns + call.duration_ns;
  storages(call.results, count);
  emit(Record::StepOut);
  next_depth_ = call.depth;
}

void BlockEncoder::figures(bool of_result, size_t position, const values::Figures& figures) {
  payload_.number(2 * position + (of_result ? 1 : 0));
  encode_figures(payload_, figures);
  emit(Record::Figures);
}

void BlockEncoder::promise(bool of_result, size_t position, uint64_t ticket) {
  payload_.number(2 * position + (of_result ? 1 : 0));
  payload_.number(ticket);
  emit(Record::Promise);
}

void BlockEncoder::delivery(uint64_t ticket, const values::Figures& figures) {
  payload_.number(ticket);
  encode_figures(payload_, figures);
  emit(Record::Delivery);
}

size_t BlockEncoder::signature(uint32_t op, const Values& values, size_t budget) {
  signature_.clear();
  signature_.number(op);
  const size_t count = encode_values(signature_, values, budget);
  const uint64_t hash = XXH3_64bits(signature_.view().data(), signature_.size());
  // Of two that share a place, the loser is only defined again.
  KnownSignature& known = signatures_[hash % signatures_.size()];
  if (known.block != block_ || known.hash != hash) {
    known = {hash, block_, signature_count_++};
    for (size_t i = 0; i < count; ++i) {
      const TensorInfo& tensor = values[i].tensor;
      define(values[i].name);
      if (values[i].kind != Value::Kind::Tensor) continue;
      for (const Symbol symbol : {tensor.dtype, tensor.device, tensor.form}) define(symbol);
    }
    payload_.bytes(signature_.view());
    emit(Record::Signature);
  }
  payload_.number(known.number);
  return count;
}

void BlockEncoder::storages(const Values& values, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    if (values[i].kind == Value::Kind::Tensor) {
      payload_.number(storages_.encode(values[i].tensor.storage));
    }
  }
}

void BlockEncoder::define(Symbol symbol) {
  if (symbol.empty() || !is_new(symbols_, symbol.id())) return;
  payload_.number(symbol.id());
  payload_.bytes(prefix(symbol.text(), std::min<size_t>(kMaxTextLength, slot_size_ / 32)));
  emit(Record::Symbol);
}

void BlockEncoder::define(const Op& op) {
  if (!is_new(ops_, op.id)) return;
  define(op.name);
  define(op.kernel);
  for (const uint32_t field : {op.id + 1, op.name.id(), op.kernel.id(), uint32_t{op.traits}}) {
    payload_.number(field);
  }
  emit(Record::Op);
}

void BlockEncoder::define(const Site& site) {
  if (site.id == 0 || !is_new(sites_, site.id)) return;
  for (const Symbol symbol : {site.module, site.file, site.caller_file}) define(symbol);
  for (const uint32_t field :
       {site.id, site.module.id(), site.file.id(), static_cast<uint32_t>(site.line),
        site.caller_file.id(), static_cast<uint32_t>(site.caller_line)}) {
    payload_.number(field);
  }
  emit(Record::Site);
}

bool BlockEncoder::is_new(std::vector<uint32_t>& defined_in, uint32_t id) const {
  if (id >= defined_in.size()) defined_in.resize(2 * size_t{id} + 1);
  return std::exchange(defined_in[id], block_) != block_;
}

void BlockEncoder::emit(Record kind) {
  records_.number(static_cast<uint64_t>(kind));
  records_.text(payload_.view());
  payload_.clear();
}

}  // namespace simple_trace::recording
