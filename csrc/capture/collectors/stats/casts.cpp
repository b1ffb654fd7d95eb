#include "capture/collectors/stats/casts.h"

#include <algorithm>
#include <cmath>

namespace simple_trace::capture {
namespace {

uint32_t version_of(const at::Tensor& tensor) {
  const c10::VariableVersion& version = tensor.unsafeGetTensorImpl()->version_counter();
  return version.enabled() ? version.current_version() : 0;
}

// The bits of its exponent, or 0 for any dtype but the usual floats.
int range_of(c10::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf: return 5;
    case at::kBFloat16:
    case at::kFloat: return 8;
    case at::kDouble: return 11;
    default: return 0;
  }
}

// Rounding keeps the order of numbers, so the extremes are exact, and they show any overflow. The
// norm and the mean are off by less than one rounding.
void round_to_bfloat16(stats::Summary& summary) {
  for (double* extreme : {&summary.min, &summary.max}) {
    *extreme = static_cast<float>(c10::BFloat16(static_cast<float>(*extreme)));
    if (std::isinf(*extreme)) (*extreme > 0 ? summary.posinf : summary.neginf) += 1;
  }
  if (std::isinf(summary.min) || std::isinf(summary.max)) {
    summary = *stats::Totals{.nan = summary.nan,
                             .posinf = summary.posinf,
                             .neginf = summary.neginf,
                             .uncounted = true}
                   .stats({.summary = true})
                   .summary;
  } else if (summary.min <= summary.max) {
    summary.mean = std::clamp(summary.mean, summary.min, summary.max);
  }
}

struct InferredStats final : PendingStats {
  InferredStats(std::shared_ptr<const PendingStats> late, c10::ScalarType cast_to)
      : source(std::move(late)), dtype(cast_to) {}

  [[nodiscard]] bool ready() const override { return source->ready(); }
  void wait(stats::Wait how) const override { source->wait(how); }
  [[nodiscard]] stats::TensorStats get() const override {
    const stats::TensorStats given = source->get();
    stats::TensorStats inferred{.summary = given.summary, .gap = given.gap};
    if (!inferred.summary) return inferred;
    if (dtype == at::kBFloat16) round_to_bfloat16(*inferred.summary);
    inferred.summary->is_inferred = true;
    return inferred;
  }

  std::shared_ptr<const PendingStats> source;
  c10::ScalarType dtype;
};

}  // namespace

CastSource::CastSource(const at::Tensor& tensor, std::shared_ptr<const PendingStats> late,
                       uint64_t epoch)
    : late_(std::move(late)),
      epoch_(epoch),
      version_(version_of(tensor)),
      dtype_(tensor.scalar_type()) {}

std::shared_ptr<const PendingStats> CastSource::infer(const at::Tensor& source,
                                                      const at::Tensor& result, uint64_t epoch) {
  const bool is_current = late_ && epoch == epoch_ && source.scalar_type() == dtype_ &&
                          !source.is_neg() && version_of(source) == version_;
  if (!is_current || result.device() != source.device() || range_of(dtype_) == 0 ||
      range_of(result.scalar_type()) < range_of(dtype_))
    return nullptr;
  return std::make_shared<InferredStats>(std::move(late_), result.scalar_type());
}

}  // namespace simple_trace::capture
