#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "event/gaps.h"
#include "recording/bytes.h"
#include "recording/read/block_index.h"
#include "recording/read/event_decoder.h"
#include "recording/read/reader.h"
#include "recording/value_codec.h"

namespace simple_trace::recording {

// Reads ahead in a stream for the statistics that a device delivered after their op had returned.
class Deliveries {
 public:
  Deliveries(BlockIndex& index, const Stream& stream, bool wants_rows)
      : index_(index), stream_(stream), wants_rows_(wants_rows) {}

  // Tickets must be asked for in rising order. `block` is where this one was promised.
  stats::TensorStats find(uint64_t ticket, size_t block);

 private:
  BlockIndex& index_;
  const Stream& stream_;
  bool wants_rows_;
  size_t next_block_ = 0;
  std::string records_;
  ByteReader unread_;
  std::shared_ptr<stats::Rows> rows_;
};

// Bounds the memory that the streams being read hold between them.
class MemoryBudget {
 public:
  // Makes `held` at least `bytes`. Throws Refusal past the limit.
  void raise(size_t& held, size_t bytes);
  void release(size_t held) { total_ -= held; }

 private:
  size_t total_ = 0;
};

// What the streams hold besides their calls.
struct StreamExtras {
  std::vector<GapCount> gaps;
  std::deque<ExceptionEvent> exceptions;
  bool has_dropped_exceptions = false;
  bool has_met_damage = false;
  std::set<std::string> ignored_lines;
  std::map<int64_t, std::vector<uint64_t>> live_storages;  // by time
};

// Turns one stream's records back into events.
class StreamReader {
 public:
  // Its events have `number` for their stream.
  StreamReader(BlockIndex& index, const Stream& stream, uint32_t number, size_t first_block,
               const ReadOptions& options, MemoryBudget& budget, StreamExtras& extras);
  ~StreamReader();

  // Moves to the next event. Returns false at the end.
  [[gnu::flatten]] bool advance();
  [[nodiscard]] const ReadEvent& event() const { return event_; }
  [[nodiscard]] size_t blocks_read() const { return next_block_; }

 private:
  struct Signature {
    const Op* op;  // null for results
    std::string_view values;
    bool wanted;
  };
  struct OpenCall {
    Call call;
    Signature signature{};
    std::string_view names;
    std::vector<Operand> operands;
    size_t held = 0;
  };
  struct Attachment {
    uint64_t target;
    stats::TensorStats stats;
  };

  [[gnu::noinline]] bool load_block();
  // Each returns whether it produced an event.
  bool read_record();
  bool read_event(const EventDecoder::Event& event, ByteReader before);
  [[gnu::noinline]] bool read_old_event(Record kind, ByteReader payload, ByteReader before);
  // These two take `operands_`.
  bool begin_call(const Signature& signature, bool resumed);
  bool end_call(const Signature& signature, uint64_t flags, int64_t duration_ns);
  [[gnu::noinline]] bool read_training_event(ByteReader payload);
  bool abandon_innermost(ReadEvent::Kind kind);
  [[gnu::noinline]] void read_attachment(Record kind, ByteReader payload);
  [[gnu::noinline]] void read_definition(Record kind, ByteReader payload);
  [[gnu::noinline]] void read_freed(ByteReader payload);
  [[gnu::noinline]] void read_memory(ByteReader payload);
  [[gnu::noinline]] void read_live_storages(ByteReader payload);
  [[gnu::noinline]] void read_extra_call(ByteReader payload);
  [[gnu::noinline]] void read_exception(ByteReader payload);
  void read_where(ByteReader payload);

  [[nodiscard]] const Signature& signature_at(uint64_t number) const;
  [[nodiscard]] bool has_lost_call(bool resumes) const;
  void decode_arguments(OpenCall& open);
  [[gnu::noinline]] void decode(OpenCall& open, std::string_view values, std::string_view names,
                                std::span<const Operand> operands, Values& out);
  [[nodiscard]] bool attaches_a_gap() const;
  void attach_stats(Call& call);
  bool produce(ReadEvent::Kind kind, const Call& call);

  BlockIndex& index_;
  const Stream& stream_;
  const ReadOptions& options_;
  MemoryBudget& budget_;
  StreamExtras& extras_;
  bool trained_;  // the passes before that are shown as step 0
  size_t held_ = 0;
  ReadEvent event_;

  size_t next_block_;
  std::string records_;
  ByteReader unread_;
  bool after_gap_ = true;
  Deliveries deliveries_;
  SymbolCache known_symbols_;  // so that threads which read side by side seldom share a lock

  // The state that each block starts afresh.
  Definitions<Symbol> symbols_;
  Definitions<const Op*> ops_;
  Definitions<const Site*> sites_;
  std::vector<Signature> signatures_;
  EventDecoder events_;
  RecentStorages recent_storages_;
  ThreadId thread_;
  Where where_;
  std::string_view names_;  // these three are for the next call or step-out
  GroupUse group_;
  ByteReader untraced_;
  int64_t time_ns_ = 0;
  uint64_t next_index_ = 0;
  uint32_t next_depth_ = 0;
  size_t confirmed_ = 0;  // how many of the open calls this block has restated or begun

  std::vector<std::unique_ptr<OpenCall>> slots_;  // reused, so that their buffers are too
  std::vector<OpenCall*> open_;
  std::vector<Attachment> attachments_;
  std::shared_ptr<stats::Rows> rows_;    // for the next statistics
  std::vector<uint64_t> live_storages_;  // the first parts of a list
  bool has_skipped_ = false;             // a block is missing since the last call
  std::vector<Operand> operands_;        // of the event that is being read
  std::string error_;
  TrainingEvent training_event_;
  std::unique_ptr<ExceptionEvent> exception_;  // while it is being put together
};

}  // namespace simple_trace::recording
