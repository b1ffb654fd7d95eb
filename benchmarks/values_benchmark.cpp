// Prints, as JSON, how fast values are summarised and hashed on one thread, compared with just
// reading the same memory. The three take turns, so that a change in the machine's load affects
// them equally.

#include <algorithm>
#include <bit>
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>
#include <vector>

#include "stats/measure.h"

namespace {

namespace stats = simple_trace::stats;

[[gnu::noinline]] uint32_t read_plainly(const std::vector<uint32_t>& words) {
  uint32_t all = 0;
  for (const uint32_t word : words) all ^= word;
  return all;
}

template <class Work>
double seconds_for(size_t repeats, const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  for (size_t i = 0; i < repeats; ++i) {
    const auto result = work();
    asm volatile("" : : "g"(result) : "memory");
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

nlohmann::json measure_size(size_t bytes) {
  std::mt19937 random(0);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<uint32_t> words(bytes / 4);
  for (uint32_t& word : words) word = std::bit_cast<uint32_t>(uniform(random));
  const std::array sizes{static_cast<int64_t>(words.size())};
  const std::array strides{int64_t{1}};
  const stats::StridedView view{words.data(), stats::Scalar::Float32, sizes, strides};

  const size_t repeats = std::max<size_t>(1, (size_t{256} << 20) / bytes);
  std::vector<double> read, norms, hashes;
  for (int round = 0; round < 15; ++round) {
    read.push_back(seconds_for(repeats, [&] { return read_plainly(words); }));
    norms.push_back(seconds_for(repeats, [&] { return measure(view, {.summary = true}).finite; }));
    hashes.push_back(seconds_for(repeats, [&] { return measure(view, {true, true, true}).hash; }));
  }
  const double gigabytes = static_cast<double>(bytes * repeats) / 1e9;
  return {{"megabytes", static_cast<double>(bytes) / (1 << 20)},
          {"read_gb_per_s", gigabytes / median(read)},
          {"norms_gb_per_s", gigabytes / median(norms)},
          {"norms_and_hashes_gb_per_s", gigabytes / median(hashes)},
          {"norms_share_of_read", median(read) / median(norms)}};
}

}  // namespace

int main() {
  const nlohmann::json result = {
      {"instruction_set", stats::supported_kernels().front().name},
      {"float32", {measure_size(size_t{256} << 10), measure_size(size_t{256} << 20)}}};
  std::cout << result.dump(2) << '\n';
}
