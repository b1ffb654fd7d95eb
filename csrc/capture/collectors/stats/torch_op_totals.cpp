#include "capture/collectors/stats/torch_op_totals.h"

#include <ATen/ops/aminmax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/sum.h>
#include <ATen/ops/view_as_real.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "capture/describe/tensor_memory.h"
#include "stats/hash.h"
#include "stats/measure.h"

namespace simple_trace::capture {
namespace {

using stats::Totals;

// Copying this much and reading it on the host costs less than launching kernels would.
constexpr int64_t kMaxBytesSentWhole = 16 << 10;
// Bounds the temporaries, which take up to 40 bytes for each number of a piece.
constexpr int64_t kMaxPieceSize = int64_t{1} << 20;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr long double kUnknown = std::numeric_limits<long double>::quiet_NaN();

template <class Number>
Number number_at(const std::byte* bytes, size_t position) {
  Number number;
  std::memcpy(&number, bytes + position * sizeof(Number), sizeof(Number));
  return number;
}

long double real_at(const std::byte* bytes, size_t position, bool is_double) {
  return is_double ? number_at<double>(bytes, position) : number_at<float>(bytes, position);
}

// All the memory from the tensor's first element to its last, as it is stored.
at::Tensor stored_span(const at::Tensor& tensor) {
  int64_t length = 1;
  for (int64_t d = 0; d < tensor.dim(); ++d) length += (tensor.size(d) - 1) * tensor.stride(d);
  at::Tensor span = tensor.as_strided({length}, {1});
  span._set_conj(false);
  span._set_neg(false);
  return span;
}

QueuedResult send_whole(at::Tensor tensor, stats::Wanted wanted) {
  at::Tensor span = stored_span(tensor);
  if (std::cmp_greater(span.nbytes(), kMaxBytesSentWhole)) {
    tensor = tensor.contiguous();
    span = stored_span(tensor);
  }
  return {span.view(at::kByte), [view = strided_view(tensor), sizes = tensor.sizes().vec(),
                                 strides = tensor.strides().vec(),
                                 wanted](const std::byte* bytes, Totals& totals) mutable {
            std::tie(view.data, view.sizes, view.strides) = std::tie(bytes, sizes, strides);
            totals.add(stats::measure(view, wanted));
          }};
}

// Visits the tensor's numbers in logical order, as flat pieces.
template <class Visit>
void for_each_piece(const at::Tensor& tensor, const Visit& visit) {
  if (tensor.numel() * (tensor.is_complex() ? 2 : 1) <= kMaxPieceSize) {
    const at::Tensor flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1);
    return visit(flat.is_complex() ? at::view_as_real(flat).view(-1) : flat);
  }
  const int64_t rows =
      kMaxPieceSize / (tensor.is_complex() ? 2 : 1) / (tensor.numel() / tensor.size(0));
  for (const at::Tensor& part : rows == 0 ? tensor.unbind(0) : tensor.split(rows)) {
    for_each_piece(part, visit);
  }
}

// Whether torch reduces it as it is, with no copy.
bool is_usual_float(const at::Tensor& tensor) {
  return tensor.is_floating_point() && tensor.itemsize() > 1;
}

bool is_reduced_as_stored(const at::Tensor& tensor, Effort effort) {
  return effort < Effort::Exact && is_usual_float(tensor) && !tensor.is_neg() &&
         tensor.is_non_overlapping_and_dense();
}

// The same numbers in a dtype that has `aminmax`, exactly, except that uint64 is shifted by 2^63.
at::Tensor comparable(const at::Tensor& piece) {
  const c10::ScalarType dtype = piece.scalar_type();
  if (is_usual_float(piece) || dtype == at::kInt || dtype == at::kLong) return piece;
  if (dtype == at::kUInt64) return piece.view(at::kLong).bitwise_xor(INT64_MIN);
  return piece.to(dtype == at::kUInt32 ? at::kLong : at::kFloat);
}

// A quick summary has the extremes in its first half, and the sum and the norm in its second.
constexpr int64_t kHalf = 16;

// Of a flat piece, or of each row of a matrix. Its `add` takes one of them.
QueuedResult queue_quick_summary(const at::Tensor& piece, bool with_sums) {
  const at::Tensor ordered = comparable(piece);
  std::vector<int64_t> shape = piece.sizes().vec();
  shape.back() = 2 * kHalf;
  const at::Tensor out = at::empty(shape, piece.options().dtype(at::kByte));
  const auto slot = [&](c10::ScalarType dtype, int64_t half, int64_t position) {
    return out.view(dtype).select(-1, half * kHalf / c10::elementSize(dtype) + position);
  };
  at::Tensor low = slot(ordered.scalar_type(), 0, 0);
  at::Tensor high = slot(ordered.scalar_type(), 0, 1);
  at::aminmax_out(low, high, ordered, piece.dim() == 1 ? std::nullopt : std::optional<int64_t>(1));

  const bool is_double = piece.scalar_type() == at::kDouble;
  // Scaling keeps the squares of 64-bit integers from overflowing a float.
  const double scale = !piece.is_floating_point() && piece.itemsize() == 8 ? 0x1p32 : 1;
  if (with_sums) {
    at::Tensor reals = is_usual_float(ordered) ? ordered : piece.to(at::kFloat);
    if (scale != 1) reals.div_(scale);
    const c10::ScalarType wide = is_double ? at::kDouble : at::kFloat;
    at::Tensor sum = slot(wide, 1, 0);
    at::Tensor norm = slot(wide, 1, 1);
    at::sum_out(sum, reals, -1, /*keepdim=*/false, wide);
    at::linalg_vector_norm_out(norm, reals, 2, -1, /*keepdim=*/false, wide);
  }

  const bool shifted = piece.scalar_type() == at::kUInt64;
  const stats::Scalar scalar = number_format((shifted ? piece : ordered).scalar_type()).scalar;
  return {out, [=, count = piece.size(-1)](const std::byte* bytes, Totals& totals) {
            constexpr int64_t kSize = 2;
            constexpr int64_t kStride = 1;
            const uint64_t shift = shifted ? uint64_t{1} << 63 : 0;
            const uint64_t extremes[] = {number_at<uint64_t>(bytes, 0) ^ shift,
                                         number_at<uint64_t>(bytes, 1) ^ shift};
            Totals part =
                stats::measure({extremes, scalar, {&kSize, 1}, {&kStride, 1}}, {.summary = true});
            const double largest = std::max(-part.min, part.max) / scale;
            const bool underflows = largest > 0 && largest < (is_double ? 1e-140 : 1e-14);
            const long double sum = with_sums ? real_at(bytes + kHalf, 0, is_double) : kUnknown;
            const long double norm = with_sums ? real_at(bytes + kHalf, 1, is_double) : kUnknown;
            part.uncounted = !part.all_finite();
            part.finite = count;
            part.sum = std::isfinite(sum) ? sum * scale : kUnknown;
            part.squares =
                std::isfinite(norm) && !underflows ? norm * scale * norm * scale : kUnknown;
            totals.add(part);
          }};
}

void queue_exact_summary(const at::Tensor& piece, std::vector<QueuedResult>& outcomes) {
  const bool is_double = piece.scalar_type() == at::kDouble;
  const at::Tensor wide = is_double ? piece : piece.to(at::kFloat);
  const at::Tensor finite = wide.abs().lt(kInfinity);
  const at::Tensor clean = wide.where(finite, 0);
  // Scaling keeps the squares from overflowing or underflowing.
  const at::Tensor scale = clean.abs().max().clamp_min(
      is_double ? std::numeric_limits<double>::min() : std::numeric_limits<float>::min());
  const at::Tensor scaled = clean.div(scale);
  outcomes.push_back(
      {at::stack({wide.where(finite, kInfinity).min(), wide.where(finite, -kInfinity).max(), scale,
                  scaled.sum(), scaled.mul(scaled).sum()}),
       [is_double](const std::byte* bytes, Totals& totals) {
         const auto real = [&](size_t position) { return real_at(bytes, position, is_double); };
         totals.add({.sum = real(3) * real(2),
                     .squares = real(4) * real(2) * real(2),
                     .min = static_cast<double>(real(0)),
                     .max = static_cast<double>(real(1))});
       }});
  outcomes.push_back(
      {at::stack({finite.sum(), wide.eq(kInfinity).sum(), wide.eq(-kInfinity).sum()}),
       [numbers = piece.numel()](const std::byte* bytes, Totals& totals) {
         const auto count = [&](size_t at) { return number_at<int64_t>(bytes, at); };
         totals.add({.finite = count(0),
                     .nan = numbers - count(0) - count(1) - count(2),
                     .posinf = count(1),
                     .neginf = count(2)});
       }});
}

// `piece` holds the numbers of `whole` from `first_index` on.
QueuedResult queue_box(const at::Tensor& piece, int64_t first_index, const at::Tensor& whole) {
  constexpr stats::Extent kNone;
  const at::Tensor wide = is_usual_float(piece) ? piece : piece.to(at::kFloat);
  const at::Tensor finite = wide.abs().lt(kInfinity);
  const at::Tensor positions =
      at::arange(first_index, first_index + piece.numel(), piece.options().dtype(at::kLong));
  std::vector<at::Tensor> ends;
  int64_t step = whole.numel() * (whole.is_complex() ? 2 : 1);
  for (const int64_t size : whole.sizes()) {
    const at::Tensor indexes = positions.div(step /= size, "floor").remainder_(size);
    ends.push_back(indexes.masked_fill(finite, kNone.first).min());
    ends.push_back(indexes.masked_fill(finite, kNone.last).max());
  }
  return {at::stack(ends), [rank = whole.dim()](const std::byte* bytes, Totals& totals) {
            const auto* box = reinterpret_cast<const stats::Extent*>(bytes);
            if (box->last >= 0) totals.add({.box = std::make_shared<stats::Box>(box, box + rank)});
          }};
}

at::Tensor low_bits(const at::Tensor& numbers, int64_t count) {
  return count == 64 ? numbers : numbers.bitwise_and((int64_t{1} << count) - 1);
}

at::Tensor position_keys(int64_t first, int64_t count, const at::Tensor& beside) {
  return at::arange(first + 1, first + 1 + count, beside.options().dtype(at::kLong))
      .mul_(static_cast<int64_t>(stats::kPositionStep));
}

// The same as mix(), in signed arithmetic, where a right shift needs a mask.
at::Tensor mix_in_place(at::Tensor mixed) {
  for (size_t round = 0; round < std::size(kMixShifts); ++round) {
    const int shift = kMixShifts[round];
    mixed.bitwise_xor_(low_bits(mixed.bitwise_right_shift(shift), 64 - shift));
    if (round < std::size(kMixFactors)) {
      mixed.mul_(static_cast<int64_t>(kMixFactors[round]));
    }
  }
  return mixed;
}

// The same as stats::group_factor(), for the group of each index.
at::Tensor group_factors(const at::Tensor& indexes) {
  at::Tensor mixed = indexes.bitwise_right_shift(std::countr_zero(stats::kHashGroup));
  mixed.bitwise_or_(int64_t{stats::kGroupBit});
  for (size_t round = 0; round < std::size(stats::kGroupShifts); ++round) {
    mixed.bitwise_and_(int64_t{UINT32_MAX});
    mixed.bitwise_xor_(mixed.bitwise_right_shift(stats::kGroupShifts[round]));
    if (round < std::size(stats::kGroupFactors)) mixed.mul_(int64_t{stats::kGroupFactors[round]});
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
  const at::Tensor indexes = at::arange(first_index, first_index + piece.numel(), bits.options());
  const at::Tensor places = indexes.bitwise_and(stats::kHashGroup - 1).add_(1);
  return mix_in_place(places.mul_(static_cast<int64_t>(stats::kPositionStep)))
      .bitwise_or_(1)
      .mul_(group_factors(indexes))
      .mul_(width == 8 ? mix_in_place(bits.clone()) : bits)
      .add_(static_cast<int64_t>(stats::kTermOfZero))
      .sum();
}

// The last axis of `numbers` as groups of a sketch, with their signs, and the groups' keys.
std::pair<at::Tensor, at::Tensor> signed_groups(const at::Tensor& numbers, int64_t first_index) {
  constexpr auto kSize = static_cast<int64_t>(stats::kSketchSize);
  const int64_t skipped = first_index % kSize;
  const int64_t groups = (skipped + numbers.size(-1) + kSize - 1) / kSize;
  const at::Tensor wide = numbers.to(at::kFloat);
  const at::Tensor padded = wide.new_zeros({numbers.size(0), groups, kSize});
  padded.view({numbers.size(0), -1})
      .narrow(1, skipped, numbers.size(-1))
      .copy_(wide.where(wide.abs().lt(stats::kLargestSketched), 0));
  const at::Tensor keys =
      mix_in_place(position_keys(first_index / kSize, groups, numbers)).view({groups, 1});
  const at::Tensor places = at::arange(kSize, keys.options());
  return {padded.mul_(keys.bitwise_right_shift(places).bitwise_and_(1).mul_(-2).add_(1)), keys};
}

// See stats/sketch.h.
at::Tensor queue_sketch(const at::Tensor& piece, int64_t first_index) {
  constexpr auto kSize = static_cast<int64_t>(stats::kSketchSize);
  const auto [groups, keys] = signed_groups(piece.view({1, -1}), first_index);
  const at::Tensor sources = at::arange(kSize, keys.options())
                                 .sub(keys.bitwise_right_shift(kSize))
                                 .bitwise_and_(kSize - 1);
  return groups.view({-1, kSize}).gather(1, sources).sum(0);
}

// See stats/row_sums.h. The piece must consist of whole rows.
QueuedResult queue_rows(const at::Tensor& piece, int64_t length) {
  const int64_t count = piece.numel() / length;
  const at::Tensor groups = signed_groups(piece.view({count, length}), 0).first;
  return {groups.view({count, -1, stats::kRowSums}).sum(1),
          [count](const std::byte* bytes, Totals& totals) {
            const auto* rows = reinterpret_cast<const stats::RowSums*>(bytes);
            totals.add({.rows = std::make_shared<stats::Rows>(rows, rows + count)});
          }};
}

void add_hash(const std::byte* bytes, Totals& totals) {
  totals.hash += number_at<uint64_t>(bytes, 0);
}

void add_sketch(const std::byte* bytes, Totals& totals) {
  totals.add({.sketch = number_at<stats::Sketch>(bytes, 0)});
}

}  // namespace

std::vector<QueuedResult> queue_totals(const at::Tensor& tensor, stats::Wanted wanted,
                                       Effort effort) {
  if (tensor.numel() == 0) return {};
  if (std::cmp_less_equal(tensor.nbytes(), kMaxBytesSentWhole)) return {send_whole(tensor, wanted)};
  const bool with_sums = effort != Effort::Extremes;
  if (is_reduced_as_stored(tensor, effort))
    return {queue_quick_summary(stored_span(tensor), with_sums)};
  std::vector<QueuedResult> outcomes;
  int64_t numbers = 0;
  for_each_piece(tensor, [&](const at::Tensor& piece) {
    if (wanted.summary && effort >= Effort::Exact && piece.is_floating_point()) {
      queue_exact_summary(piece, outcomes);
      if (wanted.box && effort == Effort::Boxed)
        outcomes.push_back(queue_box(piece, numbers, tensor));
    } else if (wanted.summary) {
      outcomes.push_back(queue_quick_summary(piece, with_sums));
    }
    if (wanted.hash) outcomes.push_back({queue_hash(piece, numbers), add_hash});
    if (wanted.sketch) outcomes.push_back({queue_sketch(piece, numbers), add_sketch});
    if (wanted.rows && tensor.size(-1) <= kMaxPieceSize)
      outcomes.push_back(queue_rows(piece, tensor.size(-1)));
    numbers += piece.numel();
  });
  return outcomes;
}

bool can_be_joined(const at::Tensor& tensor, Effort effort) {
  return is_reduced_as_stored(tensor, effort) && tensor.numel() <= kMaxPieceSize &&
         std::cmp_greater(tensor.nbytes(), kMaxBytesSentWhole);
}

// The tensors are cut into rows of one length, which are joined and summarised row by row. What is
// left over of each is small enough to be sent whole.
std::vector<std::vector<QueuedResult>> queue_joined_summaries(std::span<const at::Tensor> tensors,
                                                              Effort effort) {
  const int64_t length = kMaxBytesSentWhole / tensors.front().element_size();
  std::vector<at::Tensor> whole_rows;
  std::vector<std::vector<QueuedResult>> outcomes(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor span = stored_span(tensors[i]);
    const int64_t end = span.numel() / length * length;
    whole_rows.push_back(span.slice(0, 0, end));
    if (end < span.numel())
      outcomes[i].push_back(send_whole(span.slice(0, end), {.summary = true}));
  }
  const auto [summaries, add_row] =
      queue_quick_summary(at::cat(whole_rows).view({-1, length}), effort != Effort::Extremes);
  int64_t first = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const int64_t rows = whole_rows[i].numel() / length;
    outcomes[i].push_back({summaries.narrow(0, std::exchange(first, first + rows), rows),
                           [rows, add = add_row](const std::byte* bytes, Totals& totals) {
                             for (int64_t row = 0; row < rows; ++row)
                               add(bytes + row * 2 * kHalf, totals);
                           }});
  }
  return outcomes;
}

}  // namespace simple_trace::capture
