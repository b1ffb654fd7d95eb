#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace simple_trace {

// A set of small numbers that grows as needed, and allocates nothing while it is empty.
class BitSet {
 public:
  [[nodiscard]] bool empty() const { return words_.empty(); }
  [[nodiscard]] bool contains(size_t number) const {
    return number / 64 < words_.size() && (words_[number / 64] >> number % 64) % 2 == 1;
  }
  void insert(size_t number) {
    if (number / 64 >= words_.size()) words_.resize(number / 64 + 1);
    words_[number / 64] |= uint64_t{1} << number % 64;
  }
  BitSet& operator|=(const BitSet& other) {
    if (other.words_.size() > words_.size()) words_.resize(other.words_.size());
    for (size_t i = 0; i < other.words_.size(); ++i) words_[i] |= other.words_[i];
    return *this;
  }
  void clear() { words_.clear(); }

 private:
  std::vector<uint64_t> words_;
};

}  // namespace simple_trace
