#pragma once

#include <algorithm>
#include <cmath>

#include "stats/tensor_stats.h"

namespace simple_trace::stats {

inline double largest_magnitude(const Summary& summary) {
  return std::max(-summary.min, summary.max);
}

// The size and spread of a tensor's elements.
struct Moments {
  double mean = 0;
  double root_mean_square = 0;
  double deviation = 0;
  double largest = 0;  // in magnitude

  static Moments of(const Summary& summary, double elements) {
    const double size = summary.norm / std::sqrt(elements);
    const double offset = std::abs(summary.mean);
    // The squares themselves could overflow.
    const double deviation = std::sqrt(std::max(0.0, size - offset)) * std::sqrt(size + offset);
    return {summary.mean, size, summary.min < summary.max ? deviation : 0,
            largest_magnitude(summary)};
  }
};

}  // namespace simple_trace::stats
