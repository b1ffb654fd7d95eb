#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

// The numbers and strings of which records are made.
namespace simple_trace::recording {

class ByteWriter {
 public:
  // Writes numbers into room that has been made for them, and so checks nothing.
  struct Cursor {
    char* next;

    [[gnu::always_inline]] void number(uint64_t value) {
      for (; value >= 0x80; value >>= 7) *next++ = static_cast<char>(value | 0x80);
      *next++ = static_cast<char>(value);
    }
  };
  static uint64_t zigzag(int64_t value) {
    return (static_cast<uint64_t>(value) << 1) ^ static_cast<uint64_t>(value >> 63);
  }

  [[gnu::always_inline]] void number(uint64_t value) {
    Cursor cursor{room(kLongestNumber)};
    cursor.number(value);
    next_ = cursor.next;
  }
  void signed_number(int64_t value) { number(zigzag(value)); }
  // Writes `tag`, a length, and the numbers that `write` gives to a Cursor, up to `most` of them.
  template <class Write>
  [[gnu::always_inline]] void sized_numbers(uint8_t tag, size_t most, const Write& write) {
    char* start = room(2 + most * kLongestNumber) + 2;
    Cursor cursor{start};
    write(cursor);
    start[-2] = static_cast<char>(tag);
    start[-1] = static_cast<char>(cursor.next - start);
    next_ = cursor.next;
    if (cursor.next - start >= 0x80) [[unlikely]]
      end_long(start - buffer_.data());
  }
  void word(uint64_t value) { bytes({reinterpret_cast<const char*>(&value), sizeof(value)}); }
  void real(double value) { word(std::bit_cast<uint64_t>(value)); }
  void bytes(std::string_view data) {
    if (!data.empty()) std::memcpy(room(data.size()), data.data(), data.size());
    next_ += data.size();
  }
  void text(std::string_view data) {
    number(data.size());
    bytes(data);
  }

  // What is written between these two is preceded by its length.
  size_t begin_sized() {
    number(0);
    return size();
  }
  void end_sized(size_t start) {
    if (size() - start >= 0x80) [[unlikely]]
      return end_long(start);
    buffer_[start - 1] = static_cast<char>(size() - start);
  }

  void clear() { next_ = buffer_.data(); }
  [[nodiscard]] size_t size() const { return next_ - buffer_.data(); }
  [[nodiscard]] std::string_view view() const { return {buffer_.data(), size()}; }

  ByteWriter() = default;
  ByteWriter(const ByteWriter&) = delete;
  ByteWriter& operator=(const ByteWriter&) = delete;

 private:
  static constexpr size_t kLongestNumber = 10;

  [[gnu::always_inline]] char* room(size_t bytes) {
    if (bytes > static_cast<size_t>(std::to_address(buffer_.end()) - next_)) [[unlikely]]
      grow(bytes);
    return next_;
  }
  [[gnu::noinline]] void grow(size_t bytes) {
    const size_t used = size();
    buffer_.resize(2 * (used + bytes));
    next_ = buffer_.data() + used;
  }
  [[gnu::noinline]] void end_long(size_t start) {
    const std::string contents(view().substr(start));
    next_ = buffer_.data() + start - 1;
    text(contents);
  }

  std::vector<char> buffer_;
  char* next_ = nullptr;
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

  [[gnu::always_inline]] uint64_t number() {
    if (!rest_.empty() && static_cast<uint8_t>(rest_[0]) < 0x80) [[likely]] {
      return static_cast<uint8_t>(bytes(1)[0]);
    }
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
    const std::string_view data = {rest_.data(), count};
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
