#pragma once

#include <array>
#include <deque>
#include <optional>
#include <span>

#include "capture/collectors/training/sample.h"
#include "event/training_event.h"

// Repeats the ops with which tensors are updated in double precision, on samples of their operands.
namespace simple_trace::capture {

// From a device, samples come some time later. Beyond so many updates, the oldest is dropped.
inline constexpr size_t kMostUnsettled = 16384;

inline bool can_be_repeated(const Op& op) {
  return op.has(Fact::AddsScaled, Fact::Addcmul, Fact::Addcdiv, Fact::Lerp, Fact::Mul);
}

// Python's numbers reach some ops wrapped in tensors.
std::optional<double> number_in(const c10::IValue& value);

// The value itself, unless it is a list of a foreach op.
const c10::IValue& item_in(const c10::IValue& value, size_t item);

inline bool lines_up(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() && a.device() == b.device();
}

class ExactUpdate {
 public:
  // Only operands that line up with `model`, or have one element, can be sampled.
  ExactUpdate(const Op& op, c10::ArrayRef<c10::IValue> arguments, size_t item,
              const at::Tensor& model, TensorReader& reader);
  // A copy, whose only operand is its source.
  ExactUpdate(const at::Tensor& source, TensorReader& reader);

  [[nodiscard]] bool ready() const;
  // Call these two once it is ready. They are empty if something could not be sampled.
  const std::vector<double>& operand(size_t position) { return operands_.at(position).values(); }
  std::vector<double> result(size_t elements);

 private:
  const Op* op_ = nullptr;
  std::array<Sample, 4> operands_{Sample(1), Sample(1), Sample(1), Sample(1)};
};

// How far a series of updates has moved some elements, and how far it should have. One update may
// take a cycle of several ops, which lasts until the op that began it comes again.
class UpdateWindow {
 public:
  void begin_cycles_at(const Call& call) { first_ = {call.op, call.where.site}; }
  [[nodiscard]] bool begins_cycle(const Call& call) const {
    return first_ == std::pair(call.op, call.where.site);
  }
  [[nodiscard]] size_t elements() const { return moved_.size(); }
  void add(std::span<const double> before, std::span<const double> after,
           std::span<const double> exact);
  // Gives the training event its statistics, and the number of this series. Then it starts the next
  // window, in its first cycle.
  void report(TrainingEvent& event, const std::vector<double>& values, c10::ScalarType dtype);
  void clear();

  int cycles = 0;  // that have begun in this window

 private:
  std::pair<const Op*, const Site*> first_;
  std::vector<double> moved_;
  std::vector<double> exact_;
  double gross_ = 0;  // the sum of the updates' sizes, which may cancel out in `exact_`
  uint64_t series_ = 0;
};

// Settles the oldest updates as far as their samples have arrived. It drops those that a device has
// fallen too far behind with.
template <class Update, class Settle>
void settle_ready(std::deque<Update>& unsettled, const Settle& settle) {
  for (; !unsettled.empty(); unsettled.pop_front()) {
    Update& oldest = unsettled.front();
    const bool is_ready = oldest.before.ready() && oldest.after.ready();
    if (!is_ready && unsettled.size() <= kMostUnsettled) break;
    if (is_ready) settle(oldest);
  }
}

}  // namespace simple_trace::capture
