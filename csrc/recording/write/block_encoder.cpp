#include "recording/write/block_encoder.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "recording/value_codec.h"

namespace simple_trace::recording {
namespace {

constexpr Where kNowhere{};

constexpr auto is_named = [](const Value& value) {
  return value.kind == Value::Kind::Tensor && !value.tensor.parameter.empty();
};

}  // namespace

void BlockEncoder::start_block(int64_t time_ns) {
  ++block_;
  signatures_.fill({});
  signature_count_ = 0;
  storages_ = {};
  where_ = {};
  time_ns_ = time_ns;
  next_index_ = 0;
  next_depth_ = 0;
}

template <class Write>
void BlockEncoder::record(Record kind, const Write& write) {
  out_.number(static_cast<uint64_t>(kind));
  const size_t start = out_.begin_sized();
  write();
  out_.end_sized(start);
}

void BlockEncoder::numbers(Record kind, std::initializer_list<uint64_t> fields) {
  out_.sized_numbers(static_cast<uint8_t>(kind), fields.size(), [&](Cursor& out) {
    for (const uint64_t field : fields) out.number(field);
  });
}

void BlockEncoder::call_into(const Call& call) {
  begin_call(Record::Call, call, budget_for_values());
}

void BlockEncoder::resume(const Call& call, size_t open_calls) {
  begin_call(Record::Resume, call, slot_size_ / 16 / open_calls);
}

void BlockEncoder::write_where(const Where& where) {
  define(*where.site);
  define(*where.forward);
  define(where.label);
  define(where.node);
  const uint64_t extra = 2 * uint64_t{where.forward->id} + (where.counting == Counting::Passes);
  out_.sized_numbers(static_cast<uint8_t>(Record::Where), 7, [&](Cursor& out) {
    out.number(static_cast<uint64_t>(where.phase));
    out.number(where.step);
    for (const uint32_t id : {where.site->id, where.label.id(), where.node.id()}) out.number(id);
    const bool lacks_step = where.known() && !where.has_step();
    if (extra != 0 || lacks_step) out.number(extra);
    if (lacks_step) out.number(where.counting == Counting::FirstBackward ? 2 : 1);
  });
  where_ = where;
}

void BlockEncoder::begin_call(Record kind, const Call& call, size_t budget) {
  const bool is_collective = call.op->is(Op::kCollective);
  move_to(details_.where || is_collective ? call.where : kNowhere);
  if (const GroupUse& group = call.group; !group.name.empty()) {
    define(group.name);
    define(group.ranks);
    numbers(Record::Group, {group.name.id(), group.ranks.id(), group.ordinal});
  }
  if (call.index != next_index_ || call.depth != next_depth_) {
    numbers(Record::Position, {call.index, call.depth});
  }
  next_index_ = call.index + 1;
  next_depth_ = call.depth + 1;

  const bool has_arguments = details_.shapes || is_collective || call.op->is(Op::kNote);
  const KnownSignature& known =
      signature(call.op, has_arguments ? call.arguments : no_values_, budget);
  names(call.arguments, known.values);
  out_.sized_numbers(static_cast<uint8_t>(kind), 2 + known.values, [&](Cursor& out) {
    out.number(known.number);
    out.number(ByteWriter::zigzag(call.time_ns - time_ns_));
    storages(call.arguments, known.values, out);
  });
  time_ns_ = call.time_ns;
}

void BlockEncoder::extra_call(ExtraCall role, const Call& call) {
  move_to(call.where);
  const KnownSignature& known = signature(call.op, call.arguments, slot_size_ / 8);
  names(call.arguments, known.values);
  define(call.thread.name);
  numbers(Record::ExtraCall, {static_cast<uint64_t>(role), known.number, call.index,
                              static_cast<uint64_t>(call.thread.tid), call.thread.name.id()});
}

void BlockEncoder::ignored_lines(std::span<const std::string> patterns) {
  for (const std::string& pattern : patterns) {
    if (out_.size() + pattern.size() < slot_size_ / 8)
      record(Record::Ignored, [&] { out_.bytes(pattern); });
  }
}

void BlockEncoder::thread(const ThreadId& thread) {
  record(Record::Thread, [&] {
    out_.number(thread.tid);
    out_.bytes(thread.name.text());
  });
}

void BlockEncoder::rising(std::span<const uint64_t> sorted) {
  for (uint64_t last = 0; const uint64_t number : sorted)
    out_.number(number - std::exchange(last, number));
}

void BlockEncoder::freed(std::span<const uint64_t> sorted_storages) {
  record(Record::Freed, [&] { rising(sorted_storages); });
}

void BlockEncoder::live_storages(int64_t time_ns, size_t to_come,
                                 std::span<const uint64_t> sorted_storages) {
  record(Record::LiveStorages, [&] {
    out_.number(time_ns);
    out_.number(to_come);
    rising(sorted_storages);
  });
}

void BlockEncoder::rows(size_t first, std::span<const stats::RowSums> sums) {
  record(Record::Rows, [&] {
    out_.number(first);
    out_.bytes({reinterpret_cast<const char*>(sums.data()), sums.size_bytes()});
  });
}

void BlockEncoder::exception(const ExceptionEvent& exception) {
  extra_call(ExtraCall::Raising, exception.raising);
  if (exception.forward) extra_call(ExtraCall::Forward, *exception.forward);
  if (exception.overwriter) extra_call(ExtraCall::Overwriter, *exception.overwriter);
  record(Record::ExceptionEvent, [&] {
    out_.number(static_cast<uint64_t>(exception.reach));
    out_.number(exception.raising.time_ns);
    for (const std::string* text : {&exception.type, &exception.message, &exception.causes})
      out_.text(prefix(*text, kMaxTextLength));
  });
}

void BlockEncoder::training_event(const TrainingEvent& event) {
  const Op* op = event.at.op;
  if (op != nullptr) {
    move_to(details_.where ? event.at.where : Where{});
    define(*op);
  }
  define(event.name);
  define(event.replicas);
  uint64_t known = 0;
  for (size_t i = 0; i < kTrainingEventNumbers.size(); ++i)
    known |= std::isnan(event.*kTrainingEventNumbers[i]) ? 0 : 1 << i;
  record(Record::TrainingEvent, [&] {
    out_.number(static_cast<uint64_t>(event.kind));
    out_.number(event.flags);
    out_.number(op != nullptr ? op->id + 1 : 0);
    out_.number(event.at.index);
    out_.number(event.name.id());
    for (const StorageSpan& span : {event.tensor, event.gradient}) {
      out_.number(span.storage);
      out_.number(span.offset);
      out_.number(span.elements);
    }
    out_.number(event.updater);
    out_.number(event.replicas.id());
    out_.number(known);
    for (const auto statistic : kTrainingEventNumbers) {
      if (!std::isnan(event.*statistic)) out_.real(event.*statistic);
    }
  });
}

void BlockEncoder::memory(std::span<const MemoryChange> changes) {
  const auto site_of = [&](const MemoryChange& change) -> const Site& {
    return details_.where ? *change.site : kUnknownSite;
  };
  for (const MemoryChange& change : changes) {
    define(change.device);
    define(site_of(change));
  }
  record(Record::Memory, [&] {
    for (const MemoryChange& change : changes) {
      out_.number(static_cast<uint64_t>(change.kind) | (change.is_borrowed ? kBorrowed : 0) |
                  (change.is_restated ? kRestated : 0));
      out_.number(change.serial);
      if (change.kind != MemoryChange::Kind::Freed) out_.number(change.bytes);
      if (change.kind > MemoryChange::Kind::Found) continue;
      out_.number(change.device.id());
      out_.number(site_of(change).id);
    }
  });
}

[[gnu::always_inline]] inline void BlockEncoder::names(const Values& values, size_t count) {
  if (std::any_of(values.begin(), values.begin() + count, is_named)) write_names(values, count);
}

void BlockEncoder::write_names(const Values& values, size_t count) {
  // A foreach op over thousands of parameters has more names than a block holds.
  const size_t most_bytes = out_.size() + slot_size_ / 6;
  size_t end = 0;
  for (size_t i = 0, named = 0; i < count && out_.size() + 8 * named < most_bytes; ++i) {
    if (!is_named(values[i])) continue;
    define(values[i].tensor.parameter);
    define(values[i].tensor.role);
    ++named;
    end = i + 1;
  }
  if (end == 0) return;
  out_.sized_numbers(static_cast<uint8_t>(Record::Names), 3 * end, [&](Cursor& out) {
    for (size_t i = 0; i < end; ++i) {
      if (!is_named(values[i])) continue;
      out.number(i);
      out.number(values[i].tensor.parameter.id());
      out.number(values[i].tensor.role.id());
    }
  });
}

void BlockEncoder::step_out(const Call& call) {
  if (call.failed() && !(details_.shapes && details_.where)) extra_call(ExtraCall::Restated, call);
  if (!call.error.empty())
    record(Record::Error, [&] { out_.bytes(prefix(call.error, kMaxTextLength)); });
  const KnownSignature& known = signature(nullptr, call.results, budget_for_values());
  names(call.results, known.values);
  out_.sized_numbers(static_cast<uint8_t>(Record::StepOut), 3 + known.values, [&](Cursor& out) {
    out.number(known.number);
    out.number((call.raised ? kRaised : 0) | (call.fell_back_to_cpu ? kFellBack : 0));
    out.number(call.duration_ns + 1);
    storages(call.results, known.values, out);
  });
  if (call.duration_ns != kUntimed) time_ns_ = call.time_ns + call.duration_ns;
  next_depth_ = call.depth;
}

void BlockEncoder::stats(bool of_result, size_t position, const stats::TensorStats& stats) {
  record(Record::TensorStats, [&] {
    out_.number(2 * position + (of_result ? 1 : 0));
    encode_stats(out_, stats);
  });
}

void BlockEncoder::promise(bool of_result, size_t position, uint64_t ticket) {
  numbers(Record::Promise, {2 * position + (of_result ? 1 : 0), ticket});
}

void BlockEncoder::delivery(uint64_t ticket, const stats::TensorStats& stats) {
  record(Record::Delivery, [&] {
    out_.number(ticket);
    encode_stats(out_, stats);
  });
}

[[gnu::always_inline]] inline const BlockEncoder::KnownSignature& BlockEncoder::signature(
    const Op* op, const Values& values, size_t budget) {
  const uint32_t op_id = op != nullptr ? op->id + 1 : 0;
  const uint64_t hash = hash_values(values, (uint64_t{op_id} << 32) | budget);
  // If two signatures collide in this table, the evicted one is defined again when it recurs.
  KnownSignature& known = signatures_[hash % signatures_.size()];
  if (known.hash != hash) [[unlikely]]
    known = define_signature(op, values, budget, hash);
  return known;
}

BlockEncoder::KnownSignature BlockEncoder::define_signature(const Op* op, const Values& values,
                                                            size_t budget, uint64_t hash) {
  encoded_.clear();
  const KnownSignature known{hash, signature_count_++,
                             static_cast<uint32_t>(encode_values(encoded_, values, budget))};
  has_overflowed_ |= known.values < values.size() && budget == budget_for_values();
  if (op != nullptr) define(*op);
  for (size_t i = 0; i < known.values; ++i) {
    const TensorInfo& tensor = values[i].tensor;
    define(values[i].name);
    if (values[i].kind != Value::Kind::Tensor) continue;
    for (const Symbol symbol : {tensor.dtype, tensor.device, tensor.form}) define(symbol);
  }
  record(Record::Signature, [&] {
    out_.number(op != nullptr ? op->id + 1 : 0);
    out_.bytes(encoded_.view());
  });
  return known;
}

[[gnu::always_inline]] inline void BlockEncoder::storages(const Values& values, size_t count,
                                                          Cursor& out) {
  for (const Value& value : std::span(values.begin(), count)) {
    if (value.kind == Value::Kind::Tensor) out.number(storages_.encode(value.tensor.storage));
  }
}

void BlockEncoder::write_symbol(Symbol symbol) {
  record(Record::Symbol, [&] {
    out_.number(symbol.id());
    out_.bytes(prefix(symbol.text(), std::min<size_t>(kMaxTextLength, slot_size_ / 32)));
  });
}

void BlockEncoder::define(const Op& op) {
  if (!is_new(ops_, op.id)) return;
  define(op.name);
  define(op.kernel);
  numbers(Record::Op, {op.id + 1, op.name.id(), op.kernel.id(), op.traits});
}

void BlockEncoder::write_site(const Site& site) {
  for (const Symbol symbol :
       {site.module, site.file, site.caller_file, site.text, site.caller_text})
    define(symbol);
  numbers(Record::Site,
          {site.id, site.module.id(), site.file.id(), static_cast<uint64_t>(site.line),
           site.caller_file.id(), static_cast<uint64_t>(site.caller_line), site.text.id(),
           site.caller_text.id()});
}

}  // namespace simple_trace::recording
