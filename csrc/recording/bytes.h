#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string_view>
#include <vector>

// The numbers and strings of which records are made.
namespace simple_trace::recording {

class ByteWriter {
 public:
  void number(uint64_t value) {
    char* next = room(10);
    for (; value >= 0x80; value >>= 7) *next++ = static_cast<char>(value | 0x80);
    *next++ = static_cast<char>(value);
    size_ = next - buffer_.data();
  }
  void signed_number(int64_t value) {
    number((static_cast<uint64_t>(value) << 1) ^ static_cast<uint64_t>(value >> 63));
  }
  void word(uint64_t value) { bytes({reinterpret_cast<const char*>(&value), sizeof(value)}); }
  void real(double value) { word(std::bit_cast<uint64_t>(value)); }
  void bytes(std::string_view data) {
    if (!data.empty()) std::memcpy(room(data.size()), data.data(), data.size());
    size_ += data.size();
  }
  void text(std::string_view data) {
    number(data.size());
    bytes(data);
  }

  void clear() { size_ = 0; }
  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] std::string_view view() const { return {buffer_.data(), size_}; }

 private:
  char* room(size_t bytes) {
    if (size_ + bytes > buffer_.size()) [[unlikely]]
      buffer_.resize(2 * (size_ + bytes));
    return buffer_.data() + size_;
  }

  std::vector<char> buffer_;
  size_t size_ = 0;
};

// Bytes that no writer would have produced.
struct Malformed : std::runtime_error {
  Malformed() : std::runtime_error("malformed record") {}
};

// Throws Malformed rather than read past its end.
class ByteReader {
 public:
  ByteReader() = default;
  explicit ByteReader(std::string_view data) : rest_(data) {}

  uint64_t number() {
    uint64_t value = 0;
    for (size_t i = 0; i < rest_.size() && i < 10; ++i) {
      const auto byte = static_cast<uint8_t>(rest_[i]);
      value |= uint64_t{byte & 0x7fU} << (7 * i);
      if (byte < 0x80) {
        rest_.remove_prefix(i + 1);
        return value;
      }
    }
    throw Malformed();
  }
  uint64_t number_up_to(uint64_t limit) {
    const uint64_t value = number();
    if (value > limit) throw Malformed();
    return value;
  }
  int64_t signed_number() {
    const uint64_t value = number();
    return static_cast<int64_t>((value >> 1) ^ (0 - (value & 1)));
  }
  uint64_t word() {
    uint64_t value = 0;
    std::memcpy(&value, bytes(sizeof(value)).data(), sizeof(value));
    return value;
  }
  double real() { return std::bit_cast<double>(word()); }
  std::string_view bytes(uint64_t count) {
    if (count > rest_.size()) throw Malformed();
    const std::string_view data = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return data;
  }
  std::string_view text() { return bytes(number()); }

  [[nodiscard]] bool empty() const { return rest_.empty(); }
  [[nodiscard]] std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
};

}  // namespace simple_trace::recording
