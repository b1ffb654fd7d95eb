#pragma once

#include "event/training_event.h"
#include "model/storages.h"
#include "stats/moments.h"

namespace simple_trace::model {

StorageSpan span_of(const TensorInfo& tensor);

// The op that last wrote to a storage. It is smaller than a Call, since every result has one.
struct Writer {
  const Op* op = nullptr;
  uint64_t index = 0;
  Where where{};
  bool is_random = false;  // its values were drawn, or computed from drawn ones alone

  [[nodiscard]] Call call_on(const ThreadId& thread) const {
    return {op, thread, index, 0, 0, where};
  }
};

// The latest statistics of each storage, and the op that wrote to it. Views have none of their own.
class KnownValues {
 public:
  explicit KnownValues(Storages& storages);

  // For an argument that has statistics.
  void note_read(const TensorInfo& tensor);
  // Ask it before any of the call's results is noted.
  [[nodiscard]] bool gives_random_values(const Call& call) const;
  void note_write(const Call& call, const TensorInfo& result, bool is_random);

  // Null unless the latest statistics are of just these elements.
  [[nodiscard]] const stats::Summary* stats_of(const StorageSpan& span) const;
  // The same, or else those of a larger part of its storage, whose range then bounds its own.
  [[nodiscard]] const stats::Summary* stats_around(const TensorInfo& tensor) const;
  // From stats_around(), if all the elements are finite.
  [[nodiscard]] std::optional<stats::Moments> moments_of(const TensorInfo& tensor) const;
  // Equal for tensors that seem to hold the same values, and 0 if that cannot be told.
  [[nodiscard]] uint64_t fingerprint_of(const TensorInfo& tensor) const;
  // Its op is null if no traced op has written to the storage.
  [[nodiscard]] const Writer& writer_of(uint64_t storage) const;

 private:
  struct Known {
    stats::Summary stats;
    int64_t offset = 0;
    int64_t elements = 0;  // 0 if there are no statistics
    Writer writer{};
  };

  [[nodiscard]] const Known* known_around(const TensorInfo& tensor) const;

  StorageSlot<Known> latest_;
  StorageSlot<Known> wholes_;  // of storages whose latest statistics are a slice's
};

}  // namespace simple_trace::model
