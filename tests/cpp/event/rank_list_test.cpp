#include "event/rank_list.h"

#include <numeric>
#include <random>

#include "catch.h"

namespace simple_trace {
namespace {

TEST_CASE("any list of ranks reads back as it was written") {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test must repeat
  for (int round = 0; round < 500; ++round) {
    std::vector<int> ranks(random() % 12);
    for (int& rank : ranks) rank = static_cast<int>(random() % 6);
    CHECK(decode_ranks(encode_ranks(ranks)) == ranks);
  }
}

TEST_CASE("a big group is short, and a list that was cut or is too long is unknown") {
  std::vector<int> ranks(16384);
  std::iota(ranks.begin(), ranks.end(), 0);
  CHECK(encode_ranks(ranks).size() < 16);
  CHECK(ranks_text(ranks) == "ranks 0-16383");
  CHECK(decode_ranks("0:2:1,7:2").empty());
  CHECK(decode_ranks("0:2000000000:1,.").empty());
}

}  // namespace
}  // namespace simple_trace
