#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <optional>

#include "event/call.h"

namespace simple_trace::capture {

// Remembers a call for each key, until another key with the same remainder takes its entry. Any
// thread may use it, with no lock. Give it static storage, so that its pages cost nothing until
// used.
template <uint64_t Size>
class CallTable {
 public:
  // `key` must not be 0.
  void set(uint64_t key, const Call& call) {
    const PackedCall packed{call.op,
                            call.where.site,
                            call.where.label,
                            call.thread.name,
                            call.index & kIndexMask,
                            static_cast<uint64_t>(call.thread.tid) & kTidMask,
                            static_cast<uint64_t>(call.where.step) & kStepMask,
                            static_cast<uint64_t>(call.where.phase) & 0xf,
                            static_cast<uint64_t>(call.where.counting) & 0xf};
    const auto words = std::bit_cast<Words>(packed);
    Entry& entry = entries_[key % Size];
    std::atomic_ref(entry.key).store(0, std::memory_order_relaxed);
    for (size_t i = 0; i < words.size(); ++i)
      std::atomic_ref(entry.words[i]).store(words[i], std::memory_order_release);
    std::atomic_ref(entry.key).store(key, std::memory_order_release);
  }

  // The call has only its op, index, thread, step, phase, site and label.
  std::optional<Call> get(uint64_t key) {
    const std::optional<PackedCall> packed = packed_for(key);
    if (!packed) return std::nullopt;
    return Call{.op = packed->op,
                .thread = {.tid = static_cast<int32_t>(packed->tid), .name = packed->thread},
                .index = packed->index,
                .where = {.phase = static_cast<Phase>(packed->phase),
                          .step = static_cast<int64_t>(packed->step),
                          .site = packed->site,
                          .label = packed->label,
                          .counting = static_cast<Counting>(packed->counting)}};
  }

  std::pair<const Site*, Symbol> site_and_label_for(uint64_t key) {
    const std::optional<PackedCall> packed = packed_for(key);
    return packed ? std::pair(packed->site, packed->label) : std::pair(&kUnknownSite, Symbol());
  }

 private:
  static constexpr uint64_t kIndexMask = (uint64_t{1} << 40) - 1;
  static constexpr uint64_t kTidMask = (uint64_t{1} << 24) - 1;
  static constexpr uint64_t kStepMask = (uint64_t{1} << 56) - 1;

  struct PackedCall {
    const Op* op;
    const Site* site;
    Symbol label;
    Symbol thread;
    uint64_t index : 40;
    uint64_t tid : 24;
    uint64_t step : 56;
    uint64_t phase : 4;
    uint64_t counting : 4;
  };
  using Words = std::array<uint64_t, 6>;
  struct Entry {
    uint64_t key;
    Words words;
  };

  std::optional<PackedCall> packed_for(uint64_t key) {
    Entry& entry = entries_[key % Size];
    const auto is_there = [&] { return std::atomic_ref(entry.key) == key; };
    if (!is_there()) return std::nullopt;
    Words words{};
    for (size_t i = 0; i < words.size(); ++i) words[i] = std::atomic_ref(entry.words[i]);
    // Another thread may be giving the entry to a newer key.
    return is_there() ? std::optional(std::bit_cast<PackedCall>(words)) : std::nullopt;
  }

  std::array<Entry, Size> entries_;
};

}  // namespace simple_trace::capture
