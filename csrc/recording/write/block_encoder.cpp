#include "recording/write/block_encoder.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"
#include "recording/value_codec.h"

namespace simple_trace::recording {
namespace {

constexpr Where kNowhere{};

size_t slot_of(uint64_t operand_hash) {
  return operand_hash * 0x9e3779b97f4a7c15 >> 52;
}

uint64_t hash_of(const Operand& operand) {
  if (operand.parameter.empty()) return operand.number;
  const uint64_t hash =
      extend_hash(Digest::kOfNothing, operand.number, std::bit_cast<uintptr_t>(operand.parameter));
  return hash + std::bit_cast<uintptr_t>(operand.role);
}

}  // namespace

void BlockEncoder::start_block(int64_t time_ns) {
  ++block_;
  defined_symbols_.clear();
  signatures_.clear();
  signature_starts_.clear();
  tape_.clear();
  operands_.clear();
  places_.clear();
  new_place_ = 0;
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

[[gnu::noinline]] void BlockEncoder::numbers(Record kind, std::initializer_list<uint64_t> fields) {
  out_.sized_numbers(static_cast<uint8_t>(kind), fields.size(), [&](Cursor& out) {
    for (const uint64_t field : fields) out.number(field);
  });
}

[[gnu::always_inline]] inline bool BlockEncoder::leads_to(uint32_t place,
                                                          const Where& where) const {
  if (place == 0) return where == where_;
  Where predicted = places_[place - 1];
  predicted.step = where_.step;
  return where == predicted && where.counting == where_.counting;
}

[[gnu::always_inline]] inline void BlockEncoder::operands(std::span<const Operand> given,
                                                          const Tape::Event* model) {
  const bool predicts = model != nullptr && model->operands == given.size();
  operands_.make_room(given.size());
  operands_.prefetch(operands_.end());
  if (predicts) operands_.prefetch(model->first_operand);
  for (uint32_t i = 0; i < given.size(); ++i) {
    const uint64_t hash = hash_of(given[i]);
    const uint32_t distance = predicts ? operands_.predicted_distance(model->first_operand + i) : 0;
    if (predicts && operands_.back(distance) == hash) [[likely]] {
      latest_operands_[slot_of(hash)] = operands_.end();
      operands_.add(hash, distance);
    } else {
      correct(given[i], i);
    }
  }
  if (corrections_.size() != 0) write_corrections();
}

[[gnu::noinline]] void BlockEncoder::correct(const Operand& given, uint32_t position) {
  if (corrections_.size() == 0) {
    uncorrected_ = 0;
    // A foreach op over thousands of parameters has more names than a block holds.
    names_end_ = out_.size() + slot_size_ / 6;
  }
  const bool is_named = !given.parameter.empty() && out_.size() + corrections_.size() < names_end_;
  const uint64_t hash = is_named ? hash_of(given) : given.number;
  uint32_t distance =
      operands_.end() - std::exchange(latest_operands_[slot_of(hash)], operands_.end());
  if (!operands_.reaches(distance) || operands_.back(distance) != hash) distance = 0;
  operands_.add(hash, distance);
  const Correction how = distance != 0 ? Correction::Earlier
                         : is_named    ? Correction::Named
                                       : Correction::Unnamed;
  const size_t skipped = position - std::exchange(uncorrected_, position + 1);
  corrections_.number(skipped * static_cast<size_t>(Correction::kCount) + static_cast<size_t>(how));
  if (how == Correction::Earlier) return corrections_.number(distance);
  corrections_.signed_number(static_cast<int64_t>(operands_.difference_of(given.number)));
  if (how == Correction::Named) write_names(given, corrections_);
}

[[gnu::noinline]] void BlockEncoder::write_corrections() {
  record(Record::Operands, [&] { out_.bytes(corrections_.view()); });
  corrections_.clear();
}

void BlockEncoder::write_names(const Operand& operand, ByteWriter& to) {
  for (const Symbol name : {operand.parameter, operand.role}) {
    define(name);
    to.number(name.id());
  }
}

template <class Write>
[[gnu::always_inline]] inline bool BlockEncoder::event(const NextEvent& next,
                                                       const Write& before_event) {
  const uint64_t op_id = next.op != nullptr ? next.op->id + 1 : 0;
  const uint64_t key = extend_hash(next.digest.hash, op_id << 32 | next.budget);
  const Tape::Event* model = tape_.model();
  Choice choice;
  if (model != nullptr && model->key == key &&
      (next.where == nullptr || leads_to(predicted_place(model), *next.where))) [[likely]] {
    choice = {model->signature, model->operands};
  } else {
    const std::optional<Choice> found = find_model(next, key);
    if (!found) return false;
    choice = *found;
    model = tape_.model();
  }
  uint32_t place = 0;
  if (next.where != nullptr) {
    place = new_place_ != 0 ? std::exchange(new_place_, 0) : predicted_place(model);
    if (place != 0) where_ = *next.where;
  }
  before_event();
  const uint32_t first_operand = operands_.end();
  operands({next.digest.operands.data(), choice.operands}, model);
  const int64_t delay_ns = next.time_ns - std::exchange(time_ns_, next.time_ns);
  if (choice.jump == 0 && model != nullptr && model->signature == choice.signature &&
      model->flags == next.flags && delay_ns >= 0) [[likely]] {
    out_.number(kPredictedEvent + delay_ns);
  } else {
    numbers(Record::Event, {choice.jump, choice.signature, choice.operands, next.flags,
                            ByteWriter::zigzag(delay_ns)});
  }
  last_signature_ = choice.signature;
  tape_.add(key, choice.signature, place, first_operand, choice.operands, next.flags);
  return true;
}

// A model at the same location is the best, since it is probably from the same point of the step
// before. A new signature keeps the model, as it is probably the same call with other shapes.
[[gnu::noinline]] std::optional<BlockEncoder::Choice> BlockEncoder::find_model(
    const NextEvent& next, uint64_t key) {
  const auto has_model = [&] { return tape_.model() != nullptr && tape_.model()->key == key; };
  const Where& where = next.where != nullptr ? *next.where : where_;
  Choice choice{.jump = tape_.seek(key, &where)};
  if (!has_model()) choice.jump = tape_.seek(key, nullptr);
  if (has_model()) {
    choice.signature = tape_.model()->signature;
    choice.operands = tape_.model()->operands;
  } else {
    if (next.values == nullptr) return std::nullopt;
    choice.signature = signature_starts_.size();
    choice.operands = define_signature(next.op, *next.values, next.budget);
  }
  tape_.remember(key, nullptr);
  tape_.remember(key, &where);
  if (next.where != nullptr && !leads_to(predicted_place(tape_.model()), where)) write_where(where);
  return choice;
}

uint16_t BlockEncoder::define_signature(const Op* op, const Values& values, size_t budget) {
  const size_t start = signatures_.size();
  signature_starts_.push_back(start);
  const EncodedValues encoded = encode_values(signatures_, values, start + budget);
  has_overflowed_ |= encoded.values < values.size() && budget == budget_for_values();
  if (op != nullptr) define(*op);
  for (const Value& value : std::span(values.begin(), encoded.values)) {
    define(value.name);
    if (value.kind != Value::Kind::Tensor) continue;
    const TensorInfo& tensor = value.tensor;
    for (const Symbol symbol : {tensor.dtype, tensor.device, tensor.form, tensor.placements})
      define(symbol);
  }
  record(Record::Signature, [&] {
    out_.number(op != nullptr ? op->id + 1 : 0);
    out_.bytes(signatures_.view().substr(start));
  });
  return encoded.operands;
}

void BlockEncoder::describe(uint32_t signature, const Digest& digest, Values& out) const {
  Definitions<Symbol> symbols;
  symbols.define(0, {});
  for (const Symbol symbol : defined_symbols_) symbols.define(symbol.id(), symbol);
  std::string_view bytes = signatures_.view();
  if (signature + 1 < signature_starts_.size())
    bytes = bytes.substr(0, signature_starts_[signature + 1]);
  decode_values(ByteReader(bytes.substr(signature_starts_[signature])), symbols, digest.operands,
                out);
}

[[gnu::always_inline]] inline bool BlockEncoder::begin_call(const Call& call,
                                                            const NextEvent& next) {
  return event(next, [&] {
    if (!call.group.name.empty()) write_group(call.group);
    if (!call.untraced.empty()) write_untraced(call.untraced);
    if (call.index != next_index_ || call.depth != next_depth_)
      numbers(Record::Position, {call.index, call.depth});
    next_index_ = call.index + 1;
    next_depth_ = call.depth + 1;
  });
}

[[gnu::flatten]] bool BlockEncoder::call_into(const Call& call, const Digest& arguments,
                                              bool is_described) {
  return begin_call(call,
                    {call.op, &call.where, arguments, is_described ? &call.arguments : nullptr,
                     budget_for_values(), 0, call.time_ns});
}

void BlockEncoder::begin_described(const Call& call, size_t budget, uint8_t flags) {
  const bool is_collective = call.op->is(Op::kCollective);
  const Where& where = details_.where || is_collective ? call.where : kNowhere;
  const bool has_arguments = details_.shapes || is_collective || call.op->is(Op::kNote);
  const Values& arguments = has_arguments ? call.arguments : no_values_;
  digest_values(arguments, digest_);
  begin_call(call, {call.op, &where, digest_, &arguments, budget, flags, call.time_ns});
}

void BlockEncoder::call_into(const Call& call) {
  begin_described(call, budget_for_values(), 0);
}

void BlockEncoder::resume(const Call& call, size_t open_calls) {
  begin_described(call, slot_size_ / 16 / open_calls, kResumed);
}

[[gnu::flatten]] bool BlockEncoder::step_out(const Call& call, const Digest& results,
                                             bool is_described) {
  const bool is_timed = call.duration_ns != kUntimed;
  const uint8_t flags = (call.raised ? kRaised : 0) | (call.fell_back_to_cpu ? kFellBack : 0) |
                        (is_timed ? 0 : kNotTimed);
  return event({nullptr, nullptr, results, is_described ? &call.results : nullptr,
                budget_for_values(), flags, is_timed ? call.time_ns + call.duration_ns : time_ns_},
               [&] { next_depth_ = call.depth; });
}

void BlockEncoder::step_out(const Call& call) {
  if (call.failed() && !(details_.shapes && details_.where)) extra_call(ExtraCall::Restated, call);
  if (!call.error.empty())
    record(Record::Error, [&] { out_.bytes(prefix(call.error, kMaxTextLength)); });
  digest_values(call.results, digest_);
  step_out(call, digest_, /*is_described=*/true);
}

[[gnu::noinline]] void BlockEncoder::write_group(const GroupUse& group) {
  define(group.name);
  define(group.ranks);
  numbers(Record::Group, {group.name.id(), group.ranks.id(), group.ordinal});
}

[[gnu::noinline]] void BlockEncoder::write_untraced(std::span<const uint64_t> sorted_storages) {
  record(Record::Untraced, [&] { rising(sorted_storages); });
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
  places_.push_back(where_ = where);
  new_place_ = places_.size();
}

void BlockEncoder::extra_call(ExtraCall role, const Call& call) {
  move_to(call.where);
  const size_t signature = signature_starts_.size();
  const uint32_t count = define_signature(call.op, call.arguments, slot_size_ / 8);
  digest_values(call.arguments, digest_);
  const size_t names_end = out_.size() + slot_size_ / 6;
  for (const Operand& operand : std::span(digest_.operands).first(count)) {
    corrections_.number(operand.number);
    write_names(out_.size() < names_end ? operand : Operand{}, corrections_);
  }
  define(call.thread.name);
  record(Record::ExtraCall, [&] {
    for (const uint64_t field :
         {static_cast<uint64_t>(role), uint64_t{signature}, call.index,
          static_cast<uint64_t>(call.thread.tid), uint64_t{call.thread.name.id()}})
      out_.number(field);
    out_.bytes(corrections_.view());
  });
  corrections_.clear();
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

[[gnu::noinline]] void BlockEncoder::write_symbol(Symbol symbol) {
  defined_symbols_.push_back(symbol);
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
