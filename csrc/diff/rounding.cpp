#include "diff/rounding.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>

namespace simple_trace::diff {
namespace {

// docs/diff.md gives the reasons for these.
constexpr double kFloat32 = 1e-4;
constexpr double kFloat16 = 0.01;
constexpr double kBFloat16 = 0.05;
constexpr double kFloat8 = 0.25;

std::string_view device_type(const Node& node) {
  return node.device.text().substr(0, node.device.text().find(':'));
}

double rounding_of(const Node& node) {
  const TensorState& result = *node.results[0].state;
  const std::string_view dtype = result.dtype.text();
  if (dtype.starts_with("float8")) return kFloat8;
  if (dtype == "bfloat16") return kBFloat16;
  // By default cuDNN convolves in TF32, which has the digits of float16.
  const bool is_tf32 =
      dtype == "float32" && device_type(node) == "cuda" && node.op->has(Fact::Convolution);
  return dtype == "float16" || is_tf32 ? kFloat16 : kFloat32;
}

// A cast alone does not show in which dtype a run computes.
bool compute_alike(const Node& a, const Node& b) {
  return a.name == b.name && !a.inputs.empty() && !a.is_view() && !a.op->has(Fact::Copies) &&
         !a.results.empty() && !b.results.empty() && a.results[0].state->floating &&
         b.results[0].state->floating;
}

}  // namespace

void allow_for_other_types(const Node& a, const Node& b, Rounding& rounding) {
  if (!compute_alike(a, b)) return;
  const TensorState& left = *a.results[0].state;
  const TensorState& right = *b.results[0].state;
  if (left.dtype == right.dtype && device_type(a) == device_type(b)) return;
  const double rtol = std::max(rounding_of(a), rounding_of(b));
  if (rtol <= rounding.rtol) return;
  rounding = {rtol,
              fmt::format("{} gives {} on {} in a, and {} on {} in b", a.op->name.text(),
                          left.dtype.text(), device_type(a), right.dtype.text(), device_type(b))};
}

void allow_for_other_shapes(const Node& a, const Node& b, Rounding& rounding) {
  if (!compute_alike(a, b)) return;
  if (const double rtol = rounding_of(a); rtol > std::max(rounding.rtol, kFloat32))
    rounding = {rtol,
                fmt::format("the runs have different shapes, and compute {} in {} on {}",
                            a.op->name.text(), a.results[0].state->dtype.text(), device_type(a))};
}

}  // namespace simple_trace::diff
