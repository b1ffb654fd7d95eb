#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

// Lists of ranks as text.
namespace simple_trace {

// For a recording: "first:count:stride" for each evenly spaced run, so that a big group is short.
std::string encode_ranks(std::span<const int> ranks);
// Empty if the text is damaged or was cut.
std::vector<int> decode_ranks(std::string_view text);

// For people: "0, 2-5, 7". The ranks must be sorted.
std::string ranges_text(std::span<const int> ranks);
// "rank 3" or "ranks 0, 2-5"
std::string ranks_text(std::span<const int> ranks);

}  // namespace simple_trace
