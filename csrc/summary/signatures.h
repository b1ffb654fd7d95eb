#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "model/storages.h"
#include "recording/read/reader.h"

namespace simple_trace {

// Such a kernel serves every device. It mostly calls other ops, but some compute by themselves.
inline bool has_composite_kernel(const Op& op) {
  return op.kernel.text().starts_with("Composite");
}

// What is known about the values of some tensors.
struct ValueRange {
  double min;
  double max;
  double mean;
  double deviation;
  double negative_infinities;  // as a fraction of all values, as in a mask

  static std::optional<ValueRange> of(const TensorInfo& tensor);
  void include(const ValueRange& other);
};

// The calls of one op with the same dtypes, shapes, strides and other arguments.
struct OpSignature {
  enum class How : uint8_t { Kernel, Decomposed, Fallback };

  Call call;                                      // the first, with no statistics
  std::vector<std::optional<ValueRange>> ranges;  // by the position of the argument
  uint64_t calls = 0;
  int64_t total_ns = 0;
  How how = How::Kernel;
  std::vector<uint32_t> parts{};  // the signatures that it decomposed into
  bool returned = false;
  bool is_asked_for = false;  // by the program or a decomposition, and not only inside kernels
};

// Gathers the distinct signatures of a run.
class OpSignatures {
 public:
  static constexpr size_t kMost = 100'000;

  void add(const recording::ReadEvent& event);

  // In the order of their first calls. Those with no calls ran only inside a fallback.
  std::vector<OpSignature> all;
  uint64_t calls_left_out = 0;  // past kMost

 private:
  struct OpenCall {
    std::optional<uint32_t> signature;
    bool inside_kernel;
    size_t first_ended;  // where its nested calls begin in Stream::ended
    std::vector<uint32_t> parts{};
    bool computes_through_parts = false;
  };
  struct EndedCall {
    uint32_t signature;
    int64_t duration_ns;
    bool is_asked_for;
  };
  // Only the end of a call shows that it fell back, so nested calls are counted after that.
  struct Stream {
    std::vector<OpenCall> open;
    std::vector<EndedCall> ended;
  };
  struct Process {
    Coverage coverage;
    model::Storages storages{coverage};
    model::StorageSlot<std::optional<ValueRange>> ranges{storages};
  };

  std::optional<uint32_t> signature_of(const Call& call);
  void begin(Stream& stream, const Call& call);
  void end(Stream& stream, const Call& call, bool returned);
  void count_ended(Stream& stream);
  void note_argument_ranges(OpSignature& signature, const Call& call);
  void note_result_ranges(const Call& call);

  std::unordered_map<std::string, uint32_t> numbers_;
  std::unordered_map<uint32_t, Stream> streams_;
  std::unordered_map<int32_t, Process> processes_;  // by pid
  std::string key_;
};

}  // namespace simple_trace
