#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "recording/bytes.h"
#include "recording/format.h"
#include "recording/operand_history.h"
#include "recording/value_codec.h"

namespace simple_trace::recording {

// Follows the predictions that the writer of a block made, to complete its calls and step-outs.
class EventDecoder {
 public:
  struct Event {
    uint32_t signature;
    uint16_t operands;
    uint8_t flags;
    int64_t delay_ns;
    size_t model;  // its position
  };

  void start_block();
  // Neither changes anything, so that the record can be read again.
  [[nodiscard]] Event predicted(uint64_t delay_ns) const;
  [[nodiscard]] Event read(ByteReader payload) const;

  // These two come before the event that they belong to.
  void note_where(const Where& where) {
    places_.push_back(where);
    new_place_ = places_.size();
  }
  void note_corrections(ByteReader payload) { corrections_ = payload; }
  // Gives the event's operands. For a call, `where` is the current location, which it may change.
  void take(const Event& event, const Definitions<Symbol>& symbols, Where* where,
            std::vector<Operand>& operands);

  [[nodiscard]] size_t bytes() const { return tape_.capacity() * sizeof(Past) + history_.bytes(); }

 private:
  struct Past {
    uint32_t signature;
    uint32_t place;
    uint32_t first_operand;
    uint16_t operands;
    uint8_t flags;
  };

  void take_operands(uint32_t count, const Past* model, const Definitions<Symbol>& symbols,
                     std::vector<Operand>& operands);

  std::vector<Past> tape_;
  size_t model_ = 0;
  OperandHistory<Operand> history_;
  ByteReader corrections_;
  std::vector<Where> places_;
  uint32_t new_place_ = 0;
};

// Formats 1 to 4 give each storage as itself, or as its place in a table of recent ones.
class RecentStorages {
 public:
  void read(ByteReader payload, std::vector<Operand>& operands) {
    operands.clear();
    while (!payload.empty()) {
      const uint64_t code = payload.number();
      if (code >= kSlots) slots_[(code - kSlots) % kSlots] = code - kSlots;
      operands.push_back({slots_[code % kSlots]});
    }
  }

 private:
  static constexpr uint64_t kSlots = 127;

  std::array<uint64_t, kSlots> slots_{};
};

}  // namespace simple_trace::recording
