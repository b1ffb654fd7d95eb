#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "event/consumer.h"
#include "event/digest.h"
#include "recording/bytes.h"
#include "recording/format.h"
#include "recording/operand_history.h"
#include "recording/write/tape.h"

namespace simple_trace::recording {

// Turns one stream's events into records, preceded by whatever they use that the current block has
// not defined. So each block can be read alone.
class BlockEncoder {
 public:
  // If `details` leaves out shapes or locations, only collectives and calls that fail get them.
  BlockEncoder(uint32_t slot_size, const Details& details)
      : slot_size_(slot_size), details_(details) {}

  // Forgets all that was defined.
  void start_block(int64_t time_ns);

  void call_into(const Call& call);
  void step_out(const Call& call);
  // The same for values that have a digest. Unless they are described too, these do nothing and
  // return false if the block has not met that digest.
  bool call_into(const Call& call, const Digest& arguments, bool is_described);
  bool step_out(const Call& call, const Digest& results, bool is_described);
  // The signature of the latest event, with which describe() can make up for a description.
  [[nodiscard]] uint32_t last_signature() const { return last_signature_; }
  void describe(uint32_t signature, const Digest& digest, Values& out) const;
  // Restates a call that began in an earlier block, as one of `open_calls`.
  void resume(const Call& call, size_t open_calls);
  void ignored_lines(std::span<const std::string> patterns);
  void thread(const ThreadId& thread);
  void freed(std::span<const uint64_t> sorted_storages);
  // A long list takes several records, of which the last has `to_come` 0.
  void live_storages(int64_t time_ns, size_t to_come, std::span<const uint64_t> sorted_storages);
  // For the next statistics or delivery.
  void rows(size_t first, std::span<const stats::RowSums> sums);
  void exception(const ExceptionEvent& exception);
  void training_event(const TrainingEvent& event);
  // For the innermost open call.
  void memory(std::span<const MemoryChange> changes);
  void stats(bool of_result, size_t position, const stats::TensorStats& stats);
  void promise(bool of_result, size_t position, uint64_t ticket);
  void delivery(uint64_t ticket, const stats::TensorStats& stats);

  // Whether a call has had more values than fit in a block, since this was last asked.
  bool take_overflow() { return std::exchange(has_overflowed_, false); }

  // The records since the last take().
  std::string_view take() {
    const std::string_view records = out_.view();
    out_.clear();
    return records;
  }

 private:
  using Cursor = ByteWriter::Cursor;

  // A call, a resumed call or a step-out.
  struct NextEvent {
    const Op* op;  // null for a step-out, like `where`
    const Where* where;
    const Digest& digest;
    const Values* values;  // null if they are not described
    size_t budget;
    uint8_t flags;
    int64_t time_ns;
  };

  struct Choice {
    uint32_t signature = 0;
    uint16_t operands = 0;
    uint32_t jump = 0;  // back to its model, unless that is the expected one
  };

  // For a call's arguments, or its results.
  [[nodiscard]] size_t budget_for_values() const { return slot_size_ / 3; }
  void begin_described(const Call& call, size_t budget, uint8_t flags);
  bool begin_call(const Call& call, const NextEvent& next);
  void extra_call(ExtraCall role, const Call& call);

  // Returns false if it needs the values. `before_event` may write the records that belong to it.
  template <class Write>
  bool event(const NextEvent& next, const Write& before_event);
  // For an event that was not expected. It writes the signature and the location if need be.
  std::optional<Choice> find_model(const NextEvent& next, uint64_t key);
  // Returns how many operands it has.
  uint16_t define_signature(const Op* op, const Values& values, size_t budget);
  void operands(std::span<const Operand> given, const Tape::Event* model);
  void correct(const Operand& given, uint32_t position);
  void write_corrections();
  void write_group(const GroupUse& group);
  void write_untraced(std::span<const uint64_t> sorted_storages);
  void write_names(const Operand& operand, ByteWriter& to);

  // The place that the next call moves to, unless a record says otherwise.
  [[nodiscard]] uint32_t predicted_place(const Tape::Event* model) const {
    return new_place_ == 0 && model != nullptr ? model->place : 0;
  }
  [[nodiscard]] bool leads_to(uint32_t place, const Where& where) const;
  void move_to(const Where& where) {
    if (where != where_) write_where(where);
  }
  void write_where(const Where& where);
  void rising(std::span<const uint64_t> sorted);
  void define(Symbol symbol) {
    if (!symbol.empty() && is_new(symbols_, symbol.id())) write_symbol(symbol);
  }
  void define(const Op& op);
  void define(const Site& site) {
    if (site.id != 0 && is_new(sites_, site.id)) write_site(site);
  }
  void write_symbol(Symbol symbol);
  void write_site(const Site& site);
  bool is_new(std::vector<uint32_t>& defined_in, uint32_t id) const {
    if (id >= defined_in.size()) [[unlikely]]
      defined_in.resize(2 * size_t{id} + 1);
    return std::exchange(defined_in[id], block_) != block_;
  }
  template <class Write>
  void record(Record kind, const Write& write);
  void numbers(Record kind, std::initializer_list<uint64_t> fields);

  // What every event uses comes first, so that it takes few lines of the processor's cache.
  uint32_t slot_size_;
  uint32_t last_signature_ = 0;
  uint32_t new_place_ = 0;  // that a record has moved to since the last call
  uint32_t next_depth_ = 0;
  uint64_t next_index_ = 0;
  int64_t time_ns_ = 0;
  bool has_overflowed_ = false;
  Where where_;
  ByteWriter out_;
  ByteWriter corrections_;  // of the next event's operands
  OperandHistory<uint64_t> operands_;
  Tape tape_;
  std::array<uint32_t, 4096> latest_operands_{};  // their positions, by their hashes
  std::vector<Where> places_;

  uint32_t uncorrected_ = 0;  // the position after the last of the corrections
  size_t names_end_ = 0;
  Details details_;
  const Values no_values_;
  Digest digest_;
  uint32_t block_ = 0;
  // By id, the block that last defined each.
  std::vector<uint32_t> symbols_;
  std::vector<uint32_t> ops_;
  std::vector<uint32_t> sites_;
  std::vector<Symbol> defined_symbols_;
  ByteWriter signatures_;  // the values of each in turn
  std::vector<uint32_t> signature_starts_;
};

}  // namespace simple_trace::recording
