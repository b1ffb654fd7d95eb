#include "event/rank_list.h"

#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include <sstream>

namespace simple_trace {

std::string encode_ranks(std::span<const int> ranks) {
  std::string text;
  for (size_t first = 0, end = 0; first < ranks.size(); first = end) {
    const int stride = first + 1 < ranks.size() ? ranks[first + 1] - ranks[first] : 0;
    for (end = first + 1; end < ranks.size() && ranks[end] - ranks[end - 1] == stride;) ++end;
    text += fmt::format("{}:{}:{},", ranks[first], end - first, stride);
  }
  return text + '.';
}

std::vector<int> decode_ranks(std::string_view text) {
  constexpr int64_t kMostRanks = 1 << 20;
  std::vector<int> ranks;
  std::istringstream in{std::string(text)};
  int first = 0;
  int count = 0;
  int stride = 0;
  for (char mark = 0; in >> first >> mark >> count >> mark >> stride >> mark;) {
    if (std::ssize(ranks) + count > kMostRanks) return {};
    for (int64_t i = 0; i < count; ++i) ranks.push_back(static_cast<int>(first + i * stride));
  }
  return text.ends_with('.') ? ranks : std::vector<int>();
}

std::string ranges_text(std::span<const int> ranks) {
  constexpr size_t kMostRanges = 12;
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == int64_t{ranks[last]} + 1) ++last;
    ranges.push_back(first == last ? std::to_string(ranks[first])
                                   : fmt::format("{}-{}", ranks[first], ranks[last]));
  }
  if (ranges.size() > kMostRanges) {
    ranges.resize(kMostRanges);
    ranges.push_back(fmt::format("... ({} in all)", ranks.size()));
  }
  return fmt::to_string(fmt::join(ranges, ", "));
}

std::string ranks_text(std::span<const int> ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + ranges_text(ranks);
}

}  // namespace simple_trace
