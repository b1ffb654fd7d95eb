#include "capture/collectors/training/sample.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/fault_guard.h"
#include "capture/collectors/stats/own_ops.h"
#include "capture/describe/describer.h"
#include "capture/describe/tensor_memory.h"
#include "stats/sketch.h"

namespace simple_trace::capture {
namespace {

constexpr int64_t kSampleOnHost = 512;
constexpr int64_t kSampleOnDevice = 64;

struct Spacing {
  int64_t count;
  int64_t stride;
};

Spacing spacing_for(const at::Tensor& tensor) {
  const int64_t count = std::min(tensor.numel(), tensor.is_cpu() ? kSampleOnHost : kSampleOnDevice);
  int64_t stride = tensor.numel() / count;
  // Otherwise it could meet only some of a matrix's columns.
  while (std::gcd(stride, tensor.numel()) > 1) --stride;
  return {count, stride};
}

template <class Number>
void gather(const void* data, int64_t stride, std::vector<double>& out) {
  for (size_t i = 0; i < out.size(); ++i)
    out[i] = static_cast<double>(c10::load<Number>(static_cast<const Number*>(data) + i * stride));
}

auto gatherer_for(c10::ScalarType dtype) -> decltype(&gather<float>) {
  switch (dtype) {
    case at::kDouble: return gather<double>;
    case at::kFloat: return gather<float>;
    case at::kHalf: return gather<c10::Half>;
    case at::kBFloat16: return gather<c10::BFloat16>;
    default: return nullptr;
  }
}

}  // namespace

bool Sample::is_possible(const at::Tensor& tensor) {
  return tensor.defined() && is_plain(tensor) && (tensor.is_cpu() || tensor.is_cuda()) &&
         gatherer_for(tensor.scalar_type()) != nullptr && !tensor.is_neg() && tensor.numel() > 0 &&
         tensor.is_non_overlapping_and_dense() && is_readable(tensor);
}

Sample::Sample(const at::Tensor& tensor, TensorReader& reader) {
  const Spacing spacing = spacing_for(tensor);
  if (tensor.is_cpu()) {
    values_.resize(spacing.count);
    const auto read = [&, data = tensor.const_data_ptr()] {
      gatherer_for(tensor.scalar_type())(data, spacing.stride, values_);
    };
    if (!try_reading(!is_torchs_memory(tensor), read)) values_.clear();
    return;
  }
  // The fingerprint of a row with one element is that element, but for its sign.
  const OwnOps own_ops;
  const at::Tensor column = tensor.as_strided({spacing.count, 1}, {spacing.stride, 1});
  reading_ = std::make_unique<TensorInfo>();
  TensorDescriber().describe(column, *reading_);
  reader.add(column, {.summary = true, .rows = true}, stats::Role::View, *reading_);
}

const std::vector<double>& Sample::values() {
  if (const auto reading = std::move(reading_)) {
    const stats::TensorStats stats = reading->late ? reading->late->get() : reading->stats;
    constexpr double kSign = stats::group_key(0) % 2 == 1 ? -1 : 1;
    if (stats.rows && stats.summary && stats.summary->all_finite()) {
      for (const stats::RowSums& sums : *stats.rows) values_.push_back(kSign * sums[0]);
    }
  }
  return values_;
}

double root_mean_square_distance(const std::vector<double>& from, std::vector<double> to) {
  std::ranges::transform(to, from, to.begin(), std::minus());
  return root_mean_square(to);
}

double root_mean_square(const std::vector<double>& values) {
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  return std::sqrt(squares / static_cast<double>(values.size()));
}

}  // namespace simple_trace::capture
