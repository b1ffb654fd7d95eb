#include "tree/loops.h"

#include <random>

#include "catch.h"

namespace {

namespace tree = simple_trace::tree;

// Each letter is an entry.
std::vector<tree::Folded> fold_letters(std::string_view letters) {
  std::vector<tree::Folded> out;
  tree::LoopFolder folder;
  for (const char letter : letters) {
    const auto hash = static_cast<uint64_t>(static_cast<unsigned char>(letter));
    folder.add(std::make_shared<tree::Entry>(tree::Entry{.hashes = {hash, hash}}), out);
  }
  folder.flush(out);
  return out;
}

std::string unfolded(std::span<const tree::Folded> parts) {
  std::string letters;
  for (const tree::Folded& part : parts) {
    if (const auto* loop = std::get_if<tree::Loop>(&part)) {
      for (size_t i = 0; i < loop->rounds * loop->period; ++i)
        letters += letters[letters.size() - loop->period];
    } else {
      letters += static_cast<char>(std::get<tree::EntryPtr>(part)->hashes.exact);
    }
  }
  return letters;
}

std::string nested_loops(std::mt19937& random, int depth) {
  if (depth == 0) return {static_cast<char>('a' + random() % 4)};
  std::string body;
  for (size_t parts = 1 + random() % 3; parts > 0; --parts) body += nested_loops(random, depth - 1);
  std::string letters;
  for (size_t rounds = 1 + random() % 4; rounds > 0; --rounds) letters += body;
  return letters;
}

}  // namespace

TEST_CASE("folding loops loses no entry, and changes no order") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    const std::string letters = nested_loops(random, 1 + trial % 4);
    REQUIRE(unfolded(fold_letters(letters)) == letters);
  }
}

TEST_CASE("a loop around a loop folds as a whole") {
  std::string letters;
  for (int round = 0; round < 1000; ++round) letters += "abbbbbbc";
  const auto parts = fold_letters(letters + "abd");
  // a, b, the loop of b, c, the outer loop, and the three that end it.
  REQUIRE(parts.size() == 8);
  CHECK(std::get<tree::Loop>(parts[4]).rounds == 999);
}
