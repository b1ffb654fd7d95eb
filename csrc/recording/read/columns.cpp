#include "recording/read/columns.h"

namespace simple_trace::recording {
namespace {

template <class Flag>
std::string_view pack_bits(const std::vector<Flag>& flags, std::string& bits) {
  bits.clear();
  for (size_t first = 0; first < flags.size(); first += 8) {
    unsigned byte = 0;
    for (size_t bit = 0; bit < 8 && first + bit < flags.size(); ++bit)
      byte |= static_cast<unsigned>(flags[first + bit]) << bit;
    bits.push_back(static_cast<char>(byte));
  }
  return bits;
}

}  // namespace

void Column::clear() {
  is_valid_.clear();
  words_.clear();
  offsets_.resize(1);
  used_ = 0;
}

std::vector<std::string_view> Column::buffers() {
  const std::string_view validity = pack_bits(is_valid_, validity_bits_);
  switch (type) {
    case Type::Flag: return {validity, pack_bits(words_, flag_bits_)};
    case Type::Text:
    case Type::Integers: return {validity, bytes_of(&offsets_), {bytes_.data(), used_}};
    default: return {validity, bytes_of(&words_)};
  }
}

}  // namespace simple_trace::recording
