#include "capture/storages/storage_map.h"

#include <c10/core/CPUAllocator.h>

#include <map>
#include <random>

#undef CHECK  // c10's logging has one too
#include "catch.h"

namespace {

using Map = simple_trace::capture::StorageMap<int>;

c10::Storage storage_of(int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator()};
}

}  // namespace

TEST_CASE("a storage keeps its own value through sweeps, and each free is reported once") {
  std::mt19937 draw(GENERATE(1, 2, 3));
  Map map;
  std::map<int, c10::Storage> living;
  std::vector<int> freed;
  std::vector<int> reported;
  const auto report = [&](const Map::Entry& entry) { reported.push_back(entry.state); };
  const auto leave = [](const Map::Entry& /*entry*/) {};
  for (int made = 0; made < 2000; ++made) {
    const auto [value, is_new] = map.find_or_add(living[made] = storage_of(4));
    REQUIRE(is_new);  // although malloc likes to give out the address that was freed last
    *value = made;
    if (draw() % 8 != 0) {
      const auto dying = std::next(living.begin(), static_cast<int>(draw() % living.size()));
      freed.push_back(dying->first);
      living.erase(dying);
    }
    if (draw() % 4 == 0) map.sweep_newest(draw() % 10, report, leave);
    map.sweep_if_due(report);
  }
  CHECK(map.size() <= 3 * living.size());
  CHECK(map.sweep_newest(map.size(), report, leave));
  std::ranges::sort(freed);
  std::ranges::sort(reported);
  CHECK(reported == freed);
  for (const auto& [made, storage] : living) {
    const int* value = map.find(storage.unsafeGetStorageImpl());
    REQUIRE(value != nullptr);
    REQUIRE(*value == made);
  }
}

TEST_CASE("sweeps check a bounded number of entries for each one that is added") {
  Map map;
  std::vector<c10::Storage> living;
  size_t checks = 0;
  const auto count = [&](const Map::Entry& /*entry*/) { ++checks; };
  for (int i = 0; i < 20'000; ++i) {
    map.find_or_add(living.emplace_back(storage_of(4)));
    if (map.is_sweep_due()) map.sweep_newest(map.size(), count, count);
  }
  CHECK(checks <= 2 * living.size());
  CHECK_FALSE(map.is_sweep_due());
  map.find_or_add(storage_of(64 << 20));
  CHECK(map.is_sweep_due());
}

TEST_CASE("a bounded map is emptied only if living storages fill it") {
  Map map;
  for (int i = 0; i < 100; ++i) {
    REQUIRE_FALSE(map.keep_within(8));
    map.find_or_add(storage_of(4));
  }
  map = {};
  const c10::Storage flat = storage_of(32);
  for (int offset = 0; offset < 8; ++offset) {
    REQUIRE_FALSE(map.keep_within(8));
    REQUIRE(map.find_or_add(flat, offset).second);
  }
  CHECK(map.keep_within(8));
  CHECK(map.find(flat.unsafeGetStorageImpl()) == nullptr);
}
