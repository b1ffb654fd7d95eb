#pragma once

#include <array>
#include <optional>
#include <span>
#include <unordered_map>

#include "event/call.h"
#include "event/digest.h"
#include "recording/bytes.h"

// How values and statistics are spelt inside records.
namespace simple_trace::recording {

struct EncodedValues {
  size_t values;
  size_t operands;
};
// Writes everything except operands and statistics, so that similar calls give the same bytes.
// Beyond `budget` bytes, the rest are replaced by "...". Returns how much it wrote.
EncodedValues encode_values(ByteWriter& out, const Values& values, size_t budget);

// Its hash covers all that encode_values() writes.
void digest_values(const Values& values, Digest& out);

// What a block has defined, by the writer's ids.
template <class Thing>
class Definitions {
 public:
  void define(uint64_t id, Thing thing) { recent_[id % kRecent] = {id, things_[id] = thing}; }
  Thing at(uint64_t id) const {
    if (const auto& recent = recent_[id % kRecent]; recent && recent->first == id) [[likely]]
      return recent->second;
    const auto found = things_.find(id);
    if (found == things_.end()) throw Malformed();
    recent_[id % kRecent] = *found;
    return found->second;
  }
  void clear() {
    things_.clear();
    recent_.fill({});
  }

 private:
  static constexpr size_t kRecent = 128;

  std::unordered_map<uint64_t, Thing> things_;
  mutable std::array<std::optional<std::pair<uint64_t, Thing>>, kRecent> recent_{};
};

void decode_values(ByteReader in, const Definitions<Symbol>& symbols,
                   std::span<const Operand> operands, Values& out);
// Gives the tensors among `values` their parameters' names, in formats 1 to 4.
void decode_names(ByteReader in, const Definitions<Symbol>& symbols, Values& values);

void encode_stats(ByteWriter& out, const stats::TensorStats& stats);
stats::TensorStats decode_stats(ByteReader& in);
// Adds a record's rows to those before it. If some are missing in between, it drops them all.
void decode_rows(ByteReader in, std::shared_ptr<stats::Rows>& rows);

}  // namespace simple_trace::recording
