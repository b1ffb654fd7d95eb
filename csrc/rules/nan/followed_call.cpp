#include "rules/nan/followed_call.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/mix.h"

namespace simple_trace::rules::nan {
namespace {

bool has_unusual_tensor(const Values& values) {
  return std::ranges::any_of(values, [](const Value& value) {
    return value.kind == Value::Kind::Tensor &&
           (value.tensor.stats.touched || is_sparse(value.tensor));
  });
}

uint64_t stand_in_for(const TensorInfo& sparse) {
  constexpr uint64_t kNoAddress = uint64_t{1} << 63;
  return mix(std::bit_cast<uint64_t>(sparse.elements()) + sparse.dtype.id()) | kNoAddress;
}

}  // namespace

const Call& as_followed(const Call& call, Call& copy) {
  if (!has_unusual_tensor(call.arguments) && !has_unusual_tensor(call.results)) [[likely]]
    return call;  // NOLINT(bugprone-return-const-ref-from-parameter): never a temporary
  copy = call;
  for (Values* values : {&copy.arguments, &copy.results}) {
    for (Value& value : *values) {
      TensorInfo& tensor = value.tensor;
      if (tensor.stats.touched) {
        tensor.stats.summary = std::exchange(tensor.stats.touched, {});
        tensor.fills_storage = false;
      }
      if (!is_sparse(tensor)) continue;
      if (values == &copy.arguments) {
        tensor.storage = stand_in_for(tensor);
      } else if (!tensor.stats.summary || !tensor.stats.summary->all_finite()) {
        tensor.storage = stand_in_for(tensor);
        tensor.written = tensor.fills_storage = true;
      }
    }
  }
  return copy;
}

}  // namespace simple_trace::rules::nan
