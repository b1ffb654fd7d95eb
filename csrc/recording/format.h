#pragma once

#include <xxhash.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "event/call.h"
#include "event/consumer.h"
#include "event/training_event.h"
#include "recording/files/writer_info.h"

// The recording format, which docs/format.md specifies.
namespace simple_trace::recording {

static_assert(std::endian::native == std::endian::little);

inline constexpr std::array<char, 8> kMagic = files::kRecordingMagic;
inline constexpr uint32_t kVersion = 6;

inline constexpr uint32_t kMinSlotSize = 8 << 10;
inline constexpr uint32_t kMaxSlotSize = 256 << 10;
inline constexpr uint32_t kMaxDepth = 1000;
inline constexpr size_t kMaxTextLength = 1024;
inline constexpr size_t kMaxDimensions = 255;

struct FileHeader {
  std::array<char, 8> magic = kMagic;
  uint32_t version = kVersion;
  uint32_t slot_size = 0;
  uint64_t length = 0;       // of the file, which tells a reader that it was cut
  uint64_t overwritten = 0;  // how many blocks were dropped to make room
  uint32_t streams = 0;
  uint32_t blocks = 0;  // how many were ever begun

  // A files::Heartbeat and a files::WriterInfo follow, and then a Manifest.
  static constexpr uint64_t kSizeWithWriter = 256;
  static constexpr uint64_t kSizeWithManifest = 4096;

  [[nodiscard]] uint64_t slot_offset(uint64_t slot) const {
    return kSizeWithManifest + slot * slot_size;
  }
  [[nodiscard]] bool is_sound() const {
    return version != 0 && std::has_single_bit(slot_size) && slot_size >= kMinSlotSize &&
           slot_size <= kMaxSlotSize;
  }
};

struct BlockHeader {
  static constexpr uint32_t kOpen = 0x4e45504f;    // "OPEN"
  static constexpr uint32_t kSealed = 0x4c414553;  // "SEAL"

  uint32_t state = 0;
  uint32_t used = 0;      // bytes of whole records after this header
  uint64_t checksum = 0;  // of those bytes: XXH3 once sealed, and before that a RunningChecksum
  uint64_t header_checksum = 0;  // of the members below
  int64_t time_ns = 0;
  uint32_t stream = 0;
  uint32_t number = 0;  // within the stream
  int32_t pid = 0;
  int32_t tid = 0;
  int32_t rank = process::kNoRank;
  uint32_t details = 0;  // see detail_flags()

  [[nodiscard]] uint64_t expected_header_checksum() const {
    constexpr size_t kStart = offsetof(BlockHeader, time_ns);
    return XXH3_64bits(reinterpret_cast<const char*>(this) + kStart, sizeof(*this) - kStart);
  }
  // Where the slot's next block may start, from the start of this one.
  [[nodiscard]] uint32_t extent() const { return (sizeof(*this) + used + 7) & ~7U; }
};
static_assert(sizeof(BlockHeader) == 56);

// What each bit of BlockHeader::details stands for, from the lowest up.
inline std::array<bool*, 12> detail_flags(Details& details) {
  return {&details.shapes,     &details.stats.summary, &details.stats.hash, &details.timing,
          &details.where,      &details.sync,          &details.exceptions, &details.intermittent,
          &details.stats.rows, &details.training,      &details.memory,     &details.scratch};
}

// The checksum of a block that is still being filled, such as the last one of a killed process.
class RunningChecksum {
 public:
  // The value after no bytes. It is not 0, so that zeroing a header does not pass for that.
  static constexpr uint64_t kOfNothing = 1;

  // Its upper half says how many bytes a value covers.
  static uint32_t bytes_covered_by(uint64_t value) { return value >> 32; }

  // `records` must have grown only at its end since the last call. Zeros must follow it up to a
  // multiple of 8 bytes.
  uint64_t value_for(const char* records, uint32_t bytes) {
    for (; done_ + 8 <= bytes; done_ += 8) state_ = mixed(word_at(records + done_));
    last_word_ = done_ < bytes ? word_at(records + done_) : 0;
    return value(bytes);
  }
  // Writes `added`, which is under 8 bytes long, after the `bytes` that `records` has, and returns
  // the new value. It reads nothing back, since a wide load after narrow stores stalls the
  // processor.
  [[gnu::always_inline]] uint64_t append(char* records, uint32_t bytes, uint64_t added,
                                         uint32_t size) {
    const uint32_t shift = 8 * (bytes - done_);
    last_word_ |= added << shift;
    std::memcpy(records + done_, &last_word_, 8);
    bytes += size;
    if (bytes >= done_ + 8) {
      state_ = mixed(std::exchange(last_word_, added >> (64 - shift)));
      done_ += 8;
      if (bytes > done_) std::memcpy(records + done_, &last_word_, 8);
    }
    return value(bytes);
  }

 private:
  static uint64_t word_at(const char* at) {
    uint64_t word = 0;
    std::memcpy(&word, at, sizeof(word));
    return word;
  }
  [[nodiscard]] uint64_t mixed(uint64_t word) const {
    return (std::rotl(state_, 29) ^ word) * 0x9e3779b97f4a7c15;
  }
  [[nodiscard]] uint64_t value(uint32_t bytes) const {
    const uint64_t state = done_ < bytes ? mixed(last_word_) : state_;
    return uint64_t{bytes} << 32 | static_cast<uint32_t>(state ^ state >> 32);
  }

  uint64_t state_ = kOfNothing;
  uint64_t last_word_ = 0;  // which is not yet whole
  uint32_t done_ = 0;
};

enum class Record : uint8_t {
  Symbol = 1,
  Op,
  Site,
  Signature,
  Where,
  Position,
  Call,  // these three and Names are in formats 1 to 4 only
  Resume,
  StepOut,
  Error,
  TensorStats,
  Promise,
  Delivery,
  Names,
  Group,
  ExtraCall,
  ExceptionEvent,
  Ignored,
  Freed,
  LiveStorages,
  Rows,
  Thread,
  TrainingEvent,
  Memory,
  Event,
  Operands,
  Untraced,
};

// A record that begins with this number or a higher one is a predicted event. The excess is its
// time, and nothing follows.
inline constexpr uint64_t kPredictedEvent = 64;

enum EventFlag : uint8_t { kRaised = 1, kFellBack = 2, kNotTimed = 4, kResumed = 8 };

// How an operand that was not predicted is given.
enum class Correction : uint8_t { Earlier, Unnamed, Named, kCount };

// What a call that is written outside the order of calls stands for.
enum class ExtraCall : uint8_t {
  Restated,  // the innermost open call, with the details that were left out when it began
  Raising,   // these three are members of the next ExceptionEvent
  Forward,
  Overwriter
};

// The two lowest bits are the change's kind.
enum MemoryFlag : uint8_t { kBorrowed = 4, kRestated = 8 };

// A training event's record says which of these it holds.
inline constexpr std::array kTrainingEventNumbers = {
    &TrainingEvent::rate, &TrainingEvent::gradient_norm, &TrainingEvent::size,
    &TrainingEvent::moved, &TrainingEvent::exact};

}  // namespace simple_trace::recording
