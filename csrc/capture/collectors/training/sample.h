#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "capture/collectors/stats/tensor_reader.h"

namespace simple_trace::capture {

// Some evenly spaced elements of a tensor. Tensors with the same sizes, strides and device give the
// same elements. Statistics cannot tell how far a tensor has moved, and a copy would double its
// memory.
class Sample {
 public:
  // Only dense tensors of real numbers, on the CPU or on CUDA, can be sampled.
  static bool is_possible(const at::Tensor& tensor);

  Sample() = default;
  explicit Sample(double constant) : values_{constant} {}
  // A device's values are asked for when `reader` sends. The tensor must be possible.
  Sample(const at::Tensor& tensor, TensorReader& reader);

  [[nodiscard]] bool ready() const {
    return !reading_ || !reading_->late || reading_->late->ready();
  }
  // Call it once it is ready. It is empty if they could not be read.
  const std::vector<double>& values();

 private:
  std::vector<double> values_;
  std::unique_ptr<TensorInfo> reading_;
};

double root_mean_square(const std::vector<double>& values);
// The two must have the same size.
double root_mean_square_distance(const std::vector<double>& from, std::vector<double> to);

}  // namespace simple_trace::capture
