#include "diff/fingerprints.h"

#include <bit>
#include <mutex>
#include <vector>

#include "base/leaked_singleton.h"

namespace simple_trace::diff {
namespace {

constexpr int64_t kZerosInBlock = 2048;
constexpr int64_t kMostZeros = int64_t{1} << 26;

uint64_t old_hash_of_zeros(int64_t begin, int64_t end) {
  uint64_t hash = 0;
  for (int64_t index = begin; index < end; ++index) hash += mix(stats::position_key(index));
  return hash;
}

uint64_t old_hash_of_zeros(int64_t count) {
  const std::lock_guard lock(process::mutex());
  auto& of_blocks = leaked_singleton([] { return std::vector<uint64_t>{0}; });
  const int64_t blocks = count / kZerosInBlock;
  for (int64_t next = std::ssize(of_blocks); next <= blocks; ++next) {
    of_blocks.push_back(of_blocks.back() +
                        old_hash_of_zeros((next - 1) * kZerosInBlock, next * kZerosInBlock));
  }
  return of_blocks[blocks] + old_hash_of_zeros(blocks * kZerosInBlock, count);
}

}  // namespace

std::optional<uint64_t> fingerprint_of(const stats::TensorStats& stats, Evidence evidence) {
  if (evidence == Evidence::Hashes) return stats.hash;
  if (evidence != Evidence::Sketches || !stats.sketch) return std::nullopt;
  uint64_t fingerprint = 0;
  for (const float sum : *stats.sketch)
    fingerprint = combine(fingerprint, std::bit_cast<uint32_t>(sum));
  // A sketch leaves out masks, NaN and Inf.
  if (const auto& summary = stats.summary) {
    for (const int64_t count : {summary->nan, summary->posinf, summary->neginf})
      fingerprint = combine(fingerprint, count);
    for (const double extreme : {summary->min, summary->max})
      fingerprint = combine(fingerprint, std::bit_cast<uint64_t>(extreme));
  }
  return fingerprint;
}

bool has_other_than_zeros(uint64_t hash, int64_t size, bool is_old_hash) {
  if (!is_old_hash) return hash != static_cast<uint64_t>(size) * stats::kTermOfZero;
  return size < kMostZeros && hash != old_hash_of_zeros(size);
}

}  // namespace simple_trace::diff
