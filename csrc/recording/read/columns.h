#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

namespace simple_trace::recording {

// A column of values, in the memory layout that Apache Arrow specifies.
class Column {
 public:
  enum class Type : uint8_t { Integer, Real, Flag, Text, Integers };

  explicit Column(std::string_view name) : name(name) {}

  // Adds what `cell` gives for each row, whose type becomes the column's. These are null: an empty
  // optional, NaN, an empty text and a null pointer.
  template <class Row, class Cell>
  void add(std::span<const Row> rows, const Cell& cell) {
    using Given = std::invoke_result_t<Cell, const Row&>;
    const size_t first = is_valid_.size();
    is_valid_.resize(first + rows.size());
    if constexpr (std::is_same_v<Given, std::string_view>) {
      add_runs(Type::Text, rows, cell, first);
    } else if constexpr (std::is_pointer_v<Given>) {
      add_runs(Type::Integers, rows, cell, first);
    } else {
      type = std::is_same_v<Given, bool>     ? Type::Flag
             : std::is_same_v<Given, double> ? Type::Real
                                             : Type::Integer;
      words_.resize(is_valid_.size());
      for (size_t i = 0; i < rows.size(); ++i)
        std::tie(is_valid_[first + i], words_[first + i]) = word_of(cell(rows[i]));
    }
  }
  void clear();

  // Arrow's buffers for the type. Those of Integers are followed by the one of its items.
  [[nodiscard]] std::vector<std::string_view> buffers();

  std::string_view name;
  Type type = Type::Integer;

 private:
  static std::pair<bool, int64_t> word_of(std::optional<int64_t> number) {
    return {number.has_value(), number.value_or(0)};
  }
  static std::pair<bool, int64_t> word_of(double real) {
    return {!std::isnan(real), std::bit_cast<int64_t>(real)};
  }
  static std::pair<bool, int64_t> word_of(bool flag) { return {true, flag}; }
  static std::string_view bytes_of(std::string_view text) { return text; }
  template <class Item>
  static std::string_view bytes_of(const std::vector<Item>* items) {
    if (items == nullptr) return {};
    return {reinterpret_cast<const char*>(items->data()), items->size() * sizeof(Item)};
  }

  template <class Row, class Cell>
  void add_runs(Type run_type, std::span<const Row> rows, const Cell& cell, size_t first) {
    type = run_type;
    const size_t item_size = run_type == Type::Text ? 1 : sizeof(int64_t);
    offsets_.resize(is_valid_.size() + 1);
    size_t used = used_;
    for (size_t i = 0; i < rows.size(); ++i) {
      const auto run = cell(rows[i]);
      const std::string_view bytes = bytes_of(run);
      if (used + bytes.size() > bytes_.size()) bytes_.resize(2 * (used + bytes.size()));
      if (!bytes.empty()) std::memcpy(&bytes_[used], bytes.data(), bytes.size());
      used += bytes.size();
      is_valid_[first + i] = run != decltype(run){};
      offsets_[first + i + 1] = static_cast<int32_t>(used / item_size);
    }
    used_ = used;
  }

  std::vector<uint16_t> is_valid_;  // not bytes, which the compiler must assume to alias anything
  std::vector<int64_t> words_;
  std::vector<int32_t> offsets_{0};
  std::string bytes_;
  size_t used_ = 0;
  std::string validity_bits_;
  std::string flag_bits_;
};

}  // namespace simple_trace::recording
