#include "values/zeros.h"

#include <array>
#include <atomic>

#include "values/kernels.h"

namespace simple_trace::values {
namespace {

constexpr size_t kMostBlocks = 1 << 15;

// Zero has the same bits, and so the same hash, in every dtype.
uint64_t hash_of_zeros(size_t block, size_t count) {
  static constexpr std::array<uint8_t, kBlockSize> kZeros{};
  return supported_kernels().front().hash(Scalar::UInt8, kZeros.data(), count, block * kBlockSize,
                                          1);
}

// This needs no lock, because threads that extend the table at the same time write the same values.
uint64_t hash_of_whole_blocks(size_t blocks) {
  static std::array<std::atomic<uint64_t>, kMostBlocks> hashes;
  static std::atomic<size_t> last_known{0};
  for (size_t block = last_known; block < blocks; last_known = ++block)
    hashes[block + 1] = hashes[block] + hash_of_zeros(block, kBlockSize);
  return hashes[blocks];
}

}  // namespace

std::optional<Totals> totals_of_zeros(int64_t count, Wanted wanted) {
  const size_t blocks = count / kBlockSize;
  if (wanted.hash && blocks >= kMostBlocks) return std::nullopt;
  Totals totals;
  totals.add_zeros(count);
  if (wanted.hash)
    totals.hash = hash_of_whole_blocks(blocks) + hash_of_zeros(blocks, count % kBlockSize);
  return totals;
}

}  // namespace simple_trace::values
