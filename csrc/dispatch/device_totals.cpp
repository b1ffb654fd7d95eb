#include "dispatch/device_totals.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <limits>
#include <vector>

#include "dispatch/accelerator.h"
#include "dispatch/own_ops.h"
#include "values/hash.h"

namespace simple_trace::dispatch {
namespace {

// Bounds the temporaries, which take up to 40 bytes for each number of a piece.
constexpr int64_t kMaxPieceSize = int64_t{1} << 22;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

enum RealColumn : uint8_t { kMin, kMax, kScale, kScaledSum, kScaledSquares, kRealColumns };
enum CountColumn : uint8_t { kFinite, kPosInf, kNegInf, kCountColumns };  // then the hash

// Visits the tensor's numbers in logical order, as flat pieces.
template <class Visit>
void for_each_piece(const at::Tensor& tensor, const Visit& visit) {
  if (tensor.numel() <= kMaxPieceSize) {
    const at::Tensor flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1);
    return visit(flat.is_complex() ? at::view_as_real(flat).view(-1) : flat);
  }
  const int64_t rows = kMaxPieceSize / (tensor.numel() / tensor.size(0));
  for (const at::Tensor& part : rows == 0 ? tensor.unbind(0) : tensor.split(rows)) {
    for_each_piece(part, visit);
  }
}

void queue_summary(const at::Tensor& piece, std::vector<at::Tensor>& reals,
                   std::vector<at::Tensor>& integers) {
  // Not every accelerator has doubles.
  const bool needs_double = piece.scalar_type() == at::kDouble ||
                            (piece.is_cuda() && !piece.is_floating_point() && piece.itemsize() > 2);
  const at::Tensor wide = piece.to(needs_double ? at::kDouble : at::kFloat);
  const at::Tensor finite = wide.abs().lt(kInfinity);
  const at::Tensor clean = wide.where(finite, 0);
  // Scaled, the squares neither overflow nor underflow.
  const at::Tensor scale = clean.abs().max().clamp_min(
      needs_double ? std::numeric_limits<double>::min() : std::numeric_limits<float>::min());
  const at::Tensor scaled = clean.div(scale);
  reals.insert(reals.end(),
               {wide.where(finite, kInfinity).min(), wide.where(finite, -kInfinity).max(), scale,
                scaled.sum(), scaled.mul(scaled).sum()});
  integers.insert(integers.end(),
                  {finite.sum(), wide.eq(kInfinity).sum(), wide.eq(-kInfinity).sum()});
}

at::Tensor low_bits(const at::Tensor& numbers, int64_t count) {
  return count == 64 ? numbers : numbers.bitwise_and((int64_t{1} << count) - 1);
}

// values/hash.h in signed arithmetic, where a right shift needs a mask.
at::Tensor queue_hash(const at::Tensor& piece, int64_t first_index) {
  const int64_t width = piece.element_size();
  const auto bits_type = width == 1   ? at::kChar
                         : width == 2 ? at::kShort
                         : width == 4 ? at::kInt
                                      : at::kLong;
  at::Tensor mixed = at::arange(first_index + 1, first_index + 1 + piece.numel(),
                                piece.options().dtype(at::kLong));
  mixed.mul_(static_cast<int64_t>(values::kPositionStep));
  mixed.bitwise_xor_(low_bits(piece.view(bits_type).to(at::kLong), 8 * width));
  for (size_t round = 0; round < std::size(values::kMixShifts); ++round) {
    const int shift = values::kMixShifts[round];
    mixed.bitwise_xor_(low_bits(mixed.bitwise_right_shift(shift), 64 - shift));
    if (round < std::size(values::kMixFactors)) {
      mixed.mul_(static_cast<int64_t>(values::kMixFactors[round]));
    }
  }
  return mixed.sum();
}

at::Tensor send_to_host(const std::vector<at::Tensor>& scalars) {
  const at::Tensor all = at::stack(scalars);
  return all.to(all.options().device(at::kCPU), /*non_blocking=*/true);
}

}  // namespace

DeviceTotals::DeviceTotals(const at::Tensor& tensor, values::Wanted wanted)
    : wanted_(wanted), device_(tensor.device()), done_(device_.type()) {
  const OwnOps own_ops;
  std::vector<at::Tensor> reals;
  std::vector<at::Tensor> integers;
  for_each_piece(tensor, [&](const at::Tensor& piece) {
    if (wanted.summary) queue_summary(piece, reals, integers);
    if (wanted.hash) integers.push_back(queue_hash(piece, numbers_));
    numbers_ += piece.numel();
  });
  if (wanted.summary) reals_ = send_to_host(reals);
  integers_ = send_to_host(integers);
  done_.record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
}

bool DeviceTotals::ready() const {
  return !is_capturing(device_) && done_.query();  // asking would spoil a capture
}

values::Totals DeviceTotals::wait() const {
  if (!done_.query()) done_.synchronize();
  const int64_t columns = (wanted_.summary ? kCountColumns : 0) + (wanted_.hash ? 1 : 0);
  values::Totals totals;
  for (int64_t row = 0; row < integers_.numel() / columns; ++row) {
    const int64_t* counts = integers_.const_data_ptr<int64_t>() + row * columns;
    if (wanted_.hash) totals.hash += static_cast<uint64_t>(counts[columns - 1]);
    if (!wanted_.summary) continue;
    const auto real = [&](RealColumn column) -> double {
      const int64_t at = row * kRealColumns + column;
      return reals_.scalar_type() == at::kDouble ? reals_.const_data_ptr<double>()[at]
                                                 : reals_.const_data_ptr<float>()[at];
    };
    const long double scale = real(kScale);
    totals.add({.sum = real(kScaledSum) * scale,
                .squares = real(kScaledSquares) * scale * scale,
                .min = real(kMin),
                .max = real(kMax),
                .finite = counts[kFinite],
                .posinf = counts[kPosInf],
                .neginf = counts[kNegInf]});
  }
  totals.nan = numbers_ - totals.finite - totals.posinf - totals.neginf;
  return totals;
}

}  // namespace simple_trace::dispatch
