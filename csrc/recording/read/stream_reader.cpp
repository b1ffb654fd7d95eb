#include "recording/read/stream_reader.h"

#include <algorithm>
#include <utility>

namespace simple_trace::recording {

stats::TensorStats Deliveries::find(uint64_t ticket, size_t block) {
  stats::TensorStats never_arrived{.gap = stats::Gap::NeverArrived};
  while (true) {
    if (unread_.empty()) {
      next_block_ = std::max(next_block_, block);
      if (next_block_ == stream_.blocks.size()) return never_arrived;
      const bool sound = index_.read(stream_, stream_.blocks[next_block_++], records_);
      unread_ = sound ? ByteReader(records_) : ByteReader();
      continue;
    }
    try {
      const ByteReader before = unread_;
      const uint64_t kind = unread_.number();
      if (kind >= kPredictedEvent) continue;
      ByteReader payload(unread_.text());
      const auto is = [kind](Record record) { return kind == static_cast<uint64_t>(record); };
      if (is(Record::Rows) && wants_rows_) decode_rows(payload, rows_);
      if (is(Record::TensorStats)) rows_.reset();
      if (!is(Record::Delivery)) continue;
      const uint64_t delivered = payload.number();
      if (delivered > ticket) {
        unread_ = before;
        return never_arrived;
      }
      auto rows = std::exchange(rows_, nullptr);
      if (delivered < ticket) continue;
      stats::TensorStats stats = decode_stats(payload);
      stats.rows = std::move(rows);
      return stats;
    } catch (const Malformed&) {
      unread_ = {};
    }
  }
}

namespace {

constexpr size_t kMaxHeldBytes = size_t{2} << 30;
constexpr size_t kMaxAttachments = 1 << 17;
constexpr uint64_t kLargestSize = uint64_t{1} << 56;
constexpr size_t kMaxExceptions = 64;
constexpr size_t kMaxIgnoredLines = 1000;
// Keeps all arithmetic on times, even when damaged, far from overflow. It is in the year 2116.
constexpr int64_t kLatestTime = int64_t{1} << 62;

int64_t later(int64_t time_ns, int64_t by) {
  if (by <= -kLatestTime || by >= kLatestTime || time_ns + by < 0 || time_ns + by >= kLatestTime) {
    throw Malformed();
  }
  return time_ns + by;
}

// Each number is stored as its distance from the one before.
void read_rising(ByteReader& in, std::vector<uint64_t>& numbers, size_t most = SIZE_MAX) {
  for (uint64_t number = 0; !in.empty() && numbers.size() < most;)
    numbers.push_back(number += in.number());
}

}  // namespace

void MemoryBudget::raise(size_t& held, size_t bytes) {
  if (bytes <= held) return;
  total_ += bytes - held;
  held = bytes;
  if (total_ > kMaxHeldBytes) {
    throw Refusal("the recording has more threads and open ops at once than 2 GB hold");
  }
}

StreamReader::StreamReader(BlockIndex& index, const Stream& stream, uint32_t number,
                           size_t first_block, const ReadOptions& options, MemoryBudget& budget,
                           StreamExtras& extras)
    : index_(index),
      stream_(stream),
      options_(options),
      budget_(budget),
      extras_(extras),
      trained_(index.writer && index.writer->pid == stream.thread.pid &&
               index.writer->is(files::WriterInfo::kTrained)),
      event_{.stream = number},
      next_block_(first_block),
      deliveries_(index, stream_, options.wants_rows) {}

StreamReader::~StreamReader() {
  budget_.release(held_);
  for (const auto& open : slots_) budget_.release(open->held);
}

bool StreamReader::advance() {
  do {
    try {
      while (!unread_.empty()) {
        if (read_record()) return true;
      }
    } catch (const Malformed&) {
      // A record that the end of a truncated file runs through does not count as damage.
      if (!index_.cut) index_.note_damage(stream_.blocks[next_block_ - 1].offset);
      unread_ = {};
      after_gap_ = true;
    }
  } while (load_block());
  if (open_.empty()) return false;
  try {
    if (open_.size() <= confirmed_) decode_arguments(*open_.back());
  } catch (const Malformed&) {
    index_.note_damage(stream_.blocks.back().offset);
    open_.back()->call.arguments.clear();
  }
  return abandon_innermost(ReadEvent::Kind::Unfinished);
}

bool StreamReader::load_block() {
  if (next_block_ == stream_.blocks.size()) return false;
  const BlockEntry& entry = stream_.blocks[next_block_++];
  if (after_gap_ || entry.number != stream_.blocks[next_block_ - 2].number + 1) {
    attachments_.clear();
    rows_.reset();
    error_.clear();
    has_skipped_ = entry.number > 0;
    extras_.has_met_damage |= has_skipped_ && !index_.trimmed;
  }
  after_gap_ = !index_.read(stream_, entry, records_);
  if (after_gap_) index_.note_damage(entry.offset);
  extras_.has_met_damage |= after_gap_;
  if (extras_.has_met_damage && options_.ends_at_damage) return false;
  // The factor allows for the records' definitions, and for reading ahead to deliveries.
  budget_.raise(held_, sizeof(*this) + 4 * records_.size() + events_.bytes());
  unread_ = after_gap_ ? ByteReader() : ByteReader(records_);
  after_gap_ = unread_.empty();

  symbols_.clear();
  symbols_.define(0, {});
  ops_.clear();
  ops_.define(0, nullptr);
  sites_.clear();
  sites_.define(0, &kUnknownSite);
  signatures_.clear();
  events_.start_block();
  recent_storages_ = {};
  thread_ = stream_.thread;
  where_ = {};
  names_ = {};
  group_ = {};
  untraced_ = {};
  exception_ = nullptr;
  time_ns_ = std::clamp<int64_t>(entry.time_ns, 0, kLatestTime - 1);
  next_index_ = 0;
  next_depth_ = 0;
  confirmed_ = 0;
  return true;
}

bool StreamReader::read_record() {
  const ByteReader before = unread_;
  const uint64_t head = unread_.number();
  if (head >= kPredictedEvent) return read_event(events_.predicted(head - kPredictedEvent), before);
  const auto kind = static_cast<Record>(head);
  ByteReader payload(unread_.text());
  switch (kind) {
    case Record::Event: return read_event(events_.read(payload), before);
    case Record::Operands: events_.note_corrections(payload); break;
    case Record::Call:
    case Record::Resume:
    case Record::StepOut: return read_old_event(kind, payload, before);
    case Record::Where:
      read_where(payload);
      events_.note_where(where_);
      break;
    case Record::Thread:
      thread_.tid = static_cast<int32_t>(payload.number_up_to(INT32_MAX));
      thread_.name = Symbol::from_program(Symbol::Kind::Thread, payload.rest());
      break;
    case Record::Names: names_ = payload.rest(); break;
    case Record::Group:
      group_ = {symbols_.at(payload.number()), symbols_.at(payload.number()),
                payload.number_up_to(INT64_MAX)};
      break;
    case Record::Untraced: untraced_ = payload; break;
    case Record::Freed: read_freed(payload); break;
    case Record::Memory: read_memory(payload); break;
    case Record::TrainingEvent:
      return options_.wants_training_events && read_training_event(payload);
    case Record::LiveStorages: read_live_storages(payload); break;
    case Record::Rows:
      if (options_.wants_rows) decode_rows(payload, rows_);
      break;
    case Record::Delivery: rows_.reset(); break;
    case Record::ExtraCall: read_extra_call(payload); break;
    case Record::ExceptionEvent: read_exception(payload); break;
    case Record::Position:
      next_index_ = payload.number();
      next_depth_ = payload.number_up_to(kMaxDepth);
      break;
    case Record::Error: error_ = payload.rest().substr(0, kMaxTextLength); break;
    case Record::TensorStats:
    case Record::Promise: read_attachment(kind, payload); break;
    default: read_definition(kind, payload);
  }
  return false;
}

void StreamReader::read_where(ByteReader payload) {
  where_ = {static_cast<Phase>(payload.number_up_to(kPhaseNames.size() - 1)),
            static_cast<int64_t>(payload.number_up_to(INT64_MAX)), sites_.at(payload.number()),
            symbols_.at(payload.number()), symbols_.at(payload.number())};
  if (payload.empty()) return;
  const uint64_t extra = payload.number();
  if (extra > 1) where_.forward = sites_.at(extra / 2);
  if (extra % 2 == 1 && trained_) where_.step = 0;
  if (!payload.empty() && !trained_)
    where_.counting = payload.number() == 2 ? Counting::FirstBackward : Counting::Unknown;
}

void StreamReader::read_freed(ByteReader payload) {
  if (options_.wants_freed && !open_.empty())
    read_rising(payload, open_.back()->call.freed, kMaxAttachments);
}

void StreamReader::read_memory(ByteReader payload) {
  using Kind = MemoryChange::Kind;
  if (!options_.wants_memory || open_.empty()) return;
  std::vector<MemoryChange>& changes = open_.back()->call.memory;
  while (!payload.empty()) {
    const uint64_t flags = payload.number();
    MemoryChange change{.kind = static_cast<Kind>(flags % kBorrowed),
                        .serial = payload.number(),
                        .is_borrowed = (flags & kBorrowed) != 0,
                        .is_restated = (flags & kRestated) != 0};
    if (change.kind != Kind::Freed)
      change.bytes = static_cast<int64_t>(payload.number_up_to(kLargestSize));
    if (change.kind <= Kind::Found) {
      change.device = symbols_.at(payload.number());
      change.site = sites_.at(payload.number());
    }
    changes.push_back(change);
  }
  budget_.raise(open_.back()->held, 2 * sizeof(MemoryChange) * changes.size());
}

bool StreamReader::read_training_event(ByteReader payload) {
  const uint64_t kind = payload.number();
  if (kind > static_cast<uint64_t>(TrainingEvent::Kind::Mode)) return false;
  const auto size = [&] { return static_cast<int64_t>(payload.number_up_to(kLargestSize)); };
  TrainingEvent& event = training_event_;
  event.kind = static_cast<TrainingEvent::Kind>(kind);
  event.flags = static_cast<uint16_t>(payload.number());
  event.at.op = ops_.at(payload.number());
  if (event.at.op == nullptr && event.kind >= TrainingEvent::Kind::Stepped) throw Malformed();
  event.at.thread = thread_;
  event.at.index = payload.number();
  event.at.where = event.at.op != nullptr ? where_ : Where{};
  event.name = symbols_.at(payload.number());
  for (StorageSpan* span : {&event.tensor, &event.gradient})
    *span = {payload.number(), size(), size()};
  event.updater = payload.number();
  event.replicas = symbols_.at(payload.number());
  const uint64_t known = payload.number();
  for (size_t i = 0; i < kTrainingEventNumbers.size(); ++i)
    event.*kTrainingEventNumbers[i] =
        (known >> i) % 2 == 1 ? payload.real() : TrainingEvent::kUnknown;
  event_.training_event = &event;
  return produce(ReadEvent::Kind::TrainingEvent, event.at);
}

void StreamReader::read_live_storages(ByteReader payload) {
  if (!options_.wants_live_storages) return;
  const auto time_ns = static_cast<int64_t>(payload.number_up_to(kLatestTime));
  const bool is_last = payload.number() == 0;
  read_rising(payload, live_storages_);
  if (!is_last) return;
  std::vector<uint64_t> list = std::exchange(live_storages_, {});
  std::ranges::sort(list);
  // A list with a part missing would pass living storages off as freed.
  if (!has_skipped_) extras_.live_storages[time_ns] = std::move(list);
}

void StreamReader::read_extra_call(ByteReader payload) {
  const auto role = static_cast<ExtraCall>(std::min<uint64_t>(payload.number(), UINT8_MAX));
  const Signature& signature = signature_at(payload.number());
  if (signature.op == nullptr) throw Malformed();
  Call call{
      .op = signature.op, .thread = stream_.thread, .index = payload.number(), .where = where_};
  call.thread.tid = static_cast<int32_t>(payload.number_up_to(INT32_MAX));
  if (!payload.empty()) call.thread.name = symbols_.at(payload.number());
  operands_.clear();
  while (!payload.empty()) {
    operands_.push_back(
        {payload.number(), symbols_.at(payload.number()), symbols_.at(payload.number())});
  }
  decode_values(ByteReader(signature.values), symbols_, operands_, call.arguments);
  decode_names(ByteReader(std::exchange(names_, {})), symbols_, call.arguments);
  if (role == ExtraCall::Restated && !open_.empty() && open_.back()->call.index == call.index) {
    Call& open = open_.back()->call;
    open.where = call.where;
    if (open.arguments.empty() && open_.back()->signature.values.empty())
      open.arguments = std::move(call.arguments);
  } else if (role == ExtraCall::Raising) {
    exception_ = std::make_unique<ExceptionEvent>(ExceptionEvent{.raising = std::move(call)});
  } else if (exception_ && (role == ExtraCall::Forward || role == ExtraCall::Overwriter)) {
    (role == ExtraCall::Forward ? exception_->forward : exception_->overwriter) = std::move(call);
  }
}

void StreamReader::read_exception(ByteReader payload) {
  const std::unique_ptr<ExceptionEvent> exception = std::move(exception_);
  if (!exception) throw Malformed();
  exception->reach = static_cast<ExceptionEvent::Reach>(
      payload.number_up_to(static_cast<uint64_t>(ExceptionEvent::Reach::Thread)));
  exception->raising.time_ns = static_cast<int64_t>(payload.number_up_to(kLatestTime));
  for (std::string* text : {&exception->type, &exception->message, &exception->causes})
    *text = payload.text().substr(0, kMaxTextLength);
  if (extras_.exceptions.size() == kMaxExceptions) {
    extras_.exceptions.pop_front();
    extras_.has_dropped_exceptions = true;
  }
  extras_.exceptions.push_back(std::move(*exception));
}

void StreamReader::read_attachment(Record kind, ByteReader payload) {
  if (attachments_.size() == kMaxAttachments) return;
  const uint64_t target = payload.number();
  attachments_.push_back({target, kind == Record::TensorStats
                                      ? decode_stats(payload)
                                      : deliveries_.find(payload.number(), next_block_ - 1)});
  if (kind == Record::TensorStats) attachments_.back().stats.rows = std::exchange(rows_, nullptr);
}

void StreamReader::read_definition(Record kind, ByteReader payload) {
  const auto symbol = [&] { return symbols_.at(payload.number()); };
  const auto line = [&] { return static_cast<int32_t>(payload.number_up_to(INT32_MAX)); };
  if (kind == Record::Signature) {
    const Op* op = ops_.at(payload.number());
    const bool wanted =
        op != nullptr && (options_.wants_values == nullptr || options_.wants_values(*op));
    signatures_.push_back({op, payload.rest(), wanted});
  } else if (kind == Record::Symbol) {
    const uint64_t id = payload.number();
    symbols_.define(id, known_symbols_.of(payload.rest().substr(0, kMaxTextLength)));
  } else if (kind == Record::Op) {
    const uint64_t id = payload.number();
    const Op op{symbol(), symbol(), static_cast<uint16_t>(payload.number())};
    ops_.define(id, &Op::intern(op.name, op.kernel, op.traits));
  } else if (kind == Record::Ignored && extras_.ignored_lines.size() < kMaxIgnoredLines) {
    extras_.ignored_lines.emplace(payload.rest());
  } else if (kind == Record::Site) {
    const uint64_t id = payload.number();
    Site site{symbol(), symbol(), line(), symbol(), line()};
    if (!payload.empty()) std::tie(site.text, site.caller_text) = std::pair{symbol(), symbol()};
    sites_.define(id, &Site::intern(site));
  }
}

// After a gap, calls that this block does not restate have ended unseen.
bool StreamReader::has_lost_call(bool resumes) const {
  return confirmed_ < open_.size() && (!resumes || open_[confirmed_]->call.index != next_index_);
}

bool StreamReader::read_event(const EventDecoder::Event& event, ByteReader before) {
  const bool resumes = (event.flags & kResumed) != 0;
  if (has_lost_call(resumes)) {
    unread_ = before;
    return abandon_innermost(ReadEvent::Kind::Lost);
  }
  const Signature& signature = signature_at(event.signature);
  if (event.operands > signature.values.size()) throw Malformed();
  events_.take(event, symbols_, signature.op != nullptr ? &where_ : nullptr, operands_);
  time_ns_ = later(time_ns_, event.delay_ns);
  if (signature.op != nullptr) return begin_call(signature, resumes);
  if (resumes || open_.empty()) throw Malformed();
  if ((event.flags & kNotTimed) != 0) return end_call(signature, event.flags, kUntimed);
  if (time_ns_ < open_.back()->call.time_ns) throw Malformed();
  return end_call(signature, event.flags, time_ns_ - open_.back()->call.time_ns);
}

bool StreamReader::read_old_event(Record kind, ByteReader payload, ByteReader before) {
  if (has_lost_call(kind == Record::Resume)) {
    unread_ = before;
    return abandon_innermost(ReadEvent::Kind::Lost);
  }
  const Signature& signature = signature_at(payload.number());
  if (kind != Record::StepOut) {
    time_ns_ = later(time_ns_, payload.signed_number());
    recent_storages_.read(payload, operands_);
    return begin_call(signature, kind == Record::Resume);
  }
  if (open_.empty()) throw Malformed();
  const uint64_t flags = payload.number();
  const int64_t duration_ns = static_cast<int64_t>(payload.number_up_to(kLatestTime)) - 1;
  if (duration_ns != kUntimed) time_ns_ = later(open_.back()->call.time_ns, duration_ns);
  recent_storages_.read(payload, operands_);
  return end_call(signature, flags, duration_ns);
}

bool StreamReader::begin_call(const Signature& signature, bool resumed) {
  if (signature.op == nullptr || next_depth_ >= kMaxDepth || confirmed_ >= kMaxDepth)
    throw Malformed();
  if (confirmed_ == slots_.size()) slots_.push_back(std::make_unique<OpenCall>());
  OpenCall& open = *slots_[confirmed_];
  budget_.raise(open.held, sizeof(open) + operands_.size() * sizeof(Operand));
  open.signature = signature;
  open.names = std::exchange(names_, {});
  const GroupUse group = std::exchange(group_, {});
  ByteReader untraced = std::exchange(untraced_, {});
  open.operands = operands_;
  const uint64_t index = next_index_++;
  const uint32_t depth = next_depth_++;
  if (confirmed_ < open_.size()) {
    ++confirmed_;
    return false;
  }

  Call& call = open.call;
  call.clear();
  call.op = signature.op;
  call.thread = thread_;
  call.index = index;
  call.depth = depth;
  call.time_ns = time_ns_;
  call.where = where_;
  call.group = group;
  read_rising(untraced, call.untraced);
  const bool has_gap = !resumed && call.op->is(Op::kExamines) && attaches_a_gap();
  if (signature.wanted || has_gap) decode_arguments(open);
  if (!resumed) attach_stats(call);
  if (has_gap) count_gaps(call, call.arguments, extras_.gaps);
  open_.push_back(&open);
  ++confirmed_;
  return produce(ReadEvent::Kind::CallInto, call);
}

bool StreamReader::end_call(const Signature& signature, uint64_t flags, int64_t duration_ns) {
  OpenCall& open = *open_.back();
  Call& call = open.call;
  const std::string_view names = std::exchange(names_, {});
  if ((flags & kRaised) != 0) decode_arguments(open);
  const bool has_gap =
      !call.op->is(Op::kView | Op::kDelegates | Op::kAllocation) && attaches_a_gap();
  if (open.signature.wanted || has_gap)
    decode(open, signature.values, names, operands_, call.results);
  call.duration_ns = duration_ns;
  call.raised = (flags & kRaised) != 0;
  call.fell_back_to_cpu = (flags & kFellBack) != 0;
  if (!error_.empty()) call.error = std::exchange(error_, {});
  attach_stats(call);
  if (has_gap) count_gaps(call, call.results, extras_.gaps);
  next_depth_ = call.depth;
  open_.pop_back();
  --confirmed_;
  return produce(ReadEvent::Kind::StepOut, call);
}

bool StreamReader::abandon_innermost(ReadEvent::Kind kind) {
  Call& call = open_.back()->call;
  call.results.clear();
  open_.pop_back();
  return produce(kind, call);
}

const StreamReader::Signature& StreamReader::signature_at(uint64_t number) const {
  if (number >= signatures_.size()) throw Malformed();
  return signatures_[number];
}

void StreamReader::decode_arguments(OpenCall& open) {
  if (open.call.arguments.empty())
    decode(open, open.signature.values, open.names, open.operands, open.call.arguments);
}

void StreamReader::decode(OpenCall& open, std::string_view values, std::string_view names,
                          std::span<const Operand> operands, Values& out) {
  budget_.raise(open.held, 2 * sizeof(Value) * values.size());  // a value takes at least a byte
  decode_values(ByteReader(values), symbols_, operands, out);
  decode_names(ByteReader(names), symbols_, out);
}

bool StreamReader::attaches_a_gap() const {
  return std::ranges::any_of(
      attachments_, [](const Attachment& one) { return one.stats.gap != stats::Gap::None; });
}

void StreamReader::attach_stats(Call& call) {
  for (const auto& [target, stats] : attachments_) {
    Values& values = target % 2 == 1 ? call.results : call.arguments;
    if (target / 2 < values.size()) values[target / 2].tensor.stats = stats;
  }
  attachments_.clear();
}

bool StreamReader::produce(ReadEvent::Kind kind, const Call& call) {
  has_skipped_ &= kind != ReadEvent::Kind::StepOut;
  event_.kind = kind;
  event_.call = &call;
  event_.time_ns = std::max(event_.time_ns, time_ns_);
  return true;
}

}  // namespace simple_trace::recording
