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

at::Tensor position_keys(int64_t first, int64_t count, const at::Tensor& beside) {
  return at::arange(first + 1, first + 1 + count, beside.options().dtype(at::kLong))
      .mul_(static_cast<int64_t>(values::kPositionStep));
}

// values::mix in place, in signed arithmetic, where a right shift needs a mask.
at::Tensor mix(at::Tensor mixed) {
  for (size_t round = 0; round < std::size(values::kMixShifts); ++round) {
    const int shift = values::kMixShifts[round];
    mixed.bitwise_xor_(low_bits(mixed.bitwise_right_shift(shift), 64 - shift));
    if (round < std::size(values::kMixFactors)) {
      mixed.mul_(static_cast<int64_t>(values::kMixFactors[round]));
    }
  }
  return mixed;
}

at::Tensor queue_hash(const at::Tensor& piece, int64_t first_index) {
  const int64_t width = piece.element_size();
  const auto bits_type = width == 1   ? at::kChar
                         : width == 2 ? at::kShort
                         : width == 4 ? at::kInt
                                      : at::kLong;
  const at::Tensor bits = low_bits(piece.view(bits_type).to(at::kLong), 8 * width);
  return mix(position_keys(first_index, piece.numel(), piece).bitwise_xor_(bits)).sum();
}

// See values/sketch.h.
at::Tensor queue_sketch(const at::Tensor& piece, int64_t first_index) {
  constexpr auto kSize = static_cast<int64_t>(values::kSketchSize);
  const int64_t skipped = first_index % kSize;
  const int64_t groups = (skipped + piece.numel() + kSize - 1) / kSize;
  const at::Tensor wide = piece.to(at::kFloat);
  const at::Tensor numbers = wide.new_zeros({groups, kSize});
  numbers.view(-1)
      .narrow(0, skipped, piece.numel())
      .copy_(wide.where(wide.abs().lt(values::kLargestSketched), 0));
  const at::Tensor keys = mix(position_keys(first_index / kSize, groups, piece)).view({groups, 1});
  const at::Tensor places = at::arange(kSize, keys.options());
  const at::Tensor signs = keys.bitwise_right_shift(places).bitwise_and_(1).mul_(-2).add_(1);
  const at::Tensor sources = places.sub(keys.bitwise_right_shift(kSize)).bitwise_and_(kSize - 1);
  return numbers.mul_(signs).gather(1, sources).sum(0);
}

at::Tensor send_to_host(const std::vector<at::Tensor>& rows) {
  const at::Tensor all = at::stack(rows);
  return all.to(all.options().device(at::kCPU), /*non_blocking=*/true);
}

}  // namespace

DeviceTotals::DeviceTotals(const at::Tensor& tensor, values::Wanted wanted)
    : wanted_(wanted), device_(tensor.device()), done_(device_.type()) {
  const OwnOps own_ops;
  std::vector<at::Tensor> reals;
  std::vector<at::Tensor> integers;
  std::vector<at::Tensor> sketches;
  for_each_piece(tensor, [&](const at::Tensor& piece) {
    if (wanted.summary) queue_summary(piece, reals, integers);
    if (wanted.hash) integers.push_back(queue_hash(piece, numbers_));
    if (wanted.sketch) sketches.push_back(queue_sketch(piece, numbers_));
    numbers_ += piece.numel();
  });
  if (wanted.summary) reals_ = send_to_host(reals);
  if (wanted.sketch) sketches_ = send_to_host(sketches);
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
    for (size_t i = 0; wanted_.sketch && i < values::kSketchSize; ++i)
      totals.sketch[i] += sketches_.const_data_ptr<float>()[row * values::kSketchSize + i];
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
