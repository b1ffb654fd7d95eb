#include "capture/collectors/training/exact_update.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "capture/describe/tensor_memory.h"

namespace simple_trace::capture {
namespace {

std::atomic<uint64_t> series_seen{0};

Sample sample_of(const c10::IValue& value, const at::Tensor& model, TensorReader& reader) {
  if (const auto number = number_in(value)) return Sample(*number);
  if (!value.isTensor() || !Sample::is_possible(value.toTensor())) return {};
  const at::Tensor& tensor = value.toTensor();
  return lines_up(tensor, model) || tensor.numel() == 1 ? Sample(tensor, reader) : Sample();
}

double exact_result(const Op& op, double old, double first, double second, double third) {
  if (op.has(Fact::Mul)) return old * first;
  if (op.has(Fact::Lerp)) return old + (first - old) * second;
  if (op.has(Fact::Addcmul)) return old + first * second * third;
  if (op.has(Fact::Addcdiv)) return old + first / second * third;
  return old + first * (op.has(Fact::Subtracts) ? -second : second);
}

}  // namespace

std::optional<double> number_in(const c10::IValue& value) {
  const c10::IValue number = value.isTensor() ? wrapped_number(value.toTensor()) : value;
  if (number.isInt()) return static_cast<double>(number.toInt());
  return number.isDouble() ? std::optional(number.toDouble()) : std::nullopt;
}

const c10::IValue& item_in(const c10::IValue& value, size_t item) {
  return value.isList() && item < value.toListRef().size() ? value.toListRef()[item] : value;
}

ExactUpdate::ExactUpdate(const Op& op, c10::ArrayRef<c10::IValue> arguments, size_t item,
                         const at::Tensor& model, TensorReader& reader)
    : op_(&op) {
  for (size_t i = 0; i < std::min(operands_.size(), arguments.size()); ++i)
    operands_[i] = sample_of(item_in(arguments[i], item), model, reader);
}

ExactUpdate::ExactUpdate(const at::Tensor& source, TensorReader& reader) {
  operands_[0] = Sample(source, reader);
}

bool ExactUpdate::ready() const {
  return std::ranges::all_of(operands_, &Sample::ready);
}

std::vector<double> ExactUpdate::result(size_t elements) {
  std::array<std::span<const double>, 4> all;
  for (size_t n = 0; n < all.size(); ++n) {
    all[n] = operand(n);
    if (all[n].size() != 1 && all[n].size() != elements) return {};
  }
  std::vector<double> results(elements);
  for (size_t i = 0; i < elements; ++i) {
    const auto at = [&](size_t n) { return all[n][std::min(i, all[n].size() - 1)]; };
    results[i] = op_ != nullptr ? exact_result(*op_, at(0), at(1), at(2), at(3)) : at(0);
  }
  return results;
}

void UpdateWindow::add(std::span<const double> before, std::span<const double> after,
                       std::span<const double> exact) {
  moved_.resize(before.size());
  exact_.resize(before.size());
  double squares = 0;
  for (size_t i = 0; i < before.size(); ++i) {
    const double change = exact[i] - before[i];
    moved_[i] += after[i] - before[i];
    exact_[i] += change;
    squares += change * change;
  }
  gross_ += std::sqrt(squares / static_cast<double>(before.size()));
}

void UpdateWindow::report(TrainingEvent& event, const std::vector<double>& values,
                          c10::ScalarType dtype) {
  if (series_ == 0) series_ = ++series_seen;
  event.updater = series_;
  event.size = root_mean_square(values);
  event.moved = root_mean_square(moved_);
  // An average of a constant decays and grows by the same, but for the rounding of its operands.
  const double noise = gross_ * (dtype == at::kHalf ? 0x1p-12 : 0x1p-9);
  const double exact = root_mean_square(exact_);
  event.exact = exact <= noise ? 0 : exact;
  clear();
  cycles = 1;
}

void UpdateWindow::clear() {
  moved_.clear();
  exact_.clear();
  gross_ = 0;
  cycles = 0;
}

}  // namespace simple_trace::capture
