#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "event/consumer.h"
#include "recording/bytes.h"
#include "recording/format.h"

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
  // Restates a call that began in an earlier block, as one of `open_calls`.
  void resume(const Call& call, size_t open_calls);
  void step_out(const Call& call);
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

  struct KnownSignature {
    uint64_t hash;
    uint32_t number;
    uint32_t values;  // how many of them fitted
  };

  // For a call's arguments, or its results.
  [[nodiscard]] size_t budget_for_values() const { return slot_size_ / 3; }
  void begin_call(Record kind, const Call& call, size_t budget);
  void extra_call(ExtraCall role, const Call& call);
  void move_to(const Where& where) {
    if (where != where_) write_where(where);
  }
  void write_where(const Where& where);
  void names(const Values& values, size_t count);
  void write_names(const Values& values, size_t count);
  // `op` is null for results.
  const KnownSignature& signature(const Op* op, const Values& values, size_t budget);
  KnownSignature define_signature(const Op* op, const Values& values, size_t budget, uint64_t hash);
  void storages(const Values& values, size_t count, Cursor& out);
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

  uint32_t slot_size_;
  Details details_;
  const Values no_values_;
  ByteWriter out_;
  ByteWriter encoded_;  // a signature that is being defined

  bool has_overflowed_ = false;
  uint32_t block_ = 0;
  // By id, the block that last defined each.
  std::vector<uint32_t> symbols_;
  std::vector<uint32_t> ops_;
  std::vector<uint32_t> sites_;
  std::array<KnownSignature, 4096> signatures_{};
  uint32_t signature_count_ = 0;
  RecentStorages storages_;
  Where where_;
  int64_t time_ns_ = 0;
  uint64_t next_index_ = 0;
  uint32_t next_depth_ = 0;
};

}  // namespace simple_trace::recording
