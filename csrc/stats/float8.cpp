#include "stats/float8.h"

#include "base/leaked_singleton.h"

namespace simple_trace::stats {

const std::array<float, 256>& float8_values(Scalar format) {
  constexpr int kFirst = static_cast<int>(Scalar::Float8E4M3Fn);
  constexpr int kFormats = static_cast<int>(Scalar::Float8E8M0Fnu) - kFirst + 1;
  const auto& tables = leaked_singleton([] {
    std::array<std::array<float, 256>, kFormats> all{};
    for (int i = 0; i < kFormats; ++i) {
      for (int bits = 0; bits < 256; ++bits) {
        all[i][bits] = decode_float8(static_cast<Scalar>(kFirst + i), bits);
      }
    }
    return all;
  });
  return tables[static_cast<int>(format) - kFirst];
}

}  // namespace simple_trace::stats
