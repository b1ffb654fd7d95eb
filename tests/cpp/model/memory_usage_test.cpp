#include "model/memory_usage.h"

#include <map>
#include <random>

#include "catch.h"

namespace simple_trace::model {
namespace {

const Site& site_at(int line) {
  return Site::intern({.file = Symbol("train.py"), .line = line});
}

Call call_in_step(int64_t step) {
  return {.op = &Op::intern(Symbol("aten::add"), Symbol("CPU"), 0),
          .thread = {1, 1},
          .where = {.phase = Phase::Forward, .step = step}};
}

TEST_CASE("the peak and its shares are those of adding everything up after each call") {
  std::mt19937 random(GENERATE(1, 2, 3));
  const Symbol device("cpu");
  MemoryUsage memory;
  std::map<uint64_t, MemoryChange> alive;
  std::map<const Site*, int64_t> at_peak;
  int64_t peak = 0;
  for (uint64_t serial = 1; serial < 2000; ++serial) {
    Call call = call_in_step(0);
    const auto some_bytes = static_cast<int64_t>(1 + random() % 1000);
    if (const auto old = alive.lower_bound(random() % serial);
        old == alive.end() || random() % 2 == 0) {
      alive[serial] = {MemoryChange::Kind::Made, serial, some_bytes, device,
                       &site_at(static_cast<int>(1 + random() % 7))};
      call.memory.push_back(alive[serial]);
    } else if (random() % 4 == 0) {
      call.memory.push_back(
          {MemoryChange::Kind::Resized, old->first, old->second.bytes = some_bytes});
    } else {
      call.memory.push_back({MemoryChange::Kind::Freed, old->first});
      alive.erase(old);
    }
    memory.add(call);
    std::map<const Site*, int64_t> now;
    int64_t total = 0;
    for (const auto& [number, storage] : alive) {
      now[storage.site] += storage.bytes;
      total += storage.bytes;
    }
    if (total > peak) std::tie(peak, at_peak) = std::pair(total, now);
  }
  std::map<const Site*, int64_t> shares;
  for (const MemoryUsage::Share& share : memory.shares(device, /*at_peak=*/true))
    shares[share.site] = share.bytes;
  CHECK(memory.devices().at("cpu").peak == peak);
  CHECK(shares == at_peak);
}

TEST_CASE("a free that overtakes the news of its storage still counts") {
  MemoryUsage memory;
  Call freeing = call_in_step(0);
  freeing.memory = {{MemoryChange::Kind::Freed, 1}};
  Call making = call_in_step(0);
  making.memory = {{MemoryChange::Kind::Made, 1, 100, Symbol("cpu"), &site_at(1)}};
  memory.add(freeing);
  memory.add(making);
  CHECK(memory.devices().at("cpu").bytes == 0);
}

TEST_CASE("an old storage that is restated late is no growth") {
  MemoryUsage memory;
  for (uint64_t step = 1; step < 20; ++step) {
    Call call = call_in_step(static_cast<int64_t>(step));
    call.memory = {{MemoryChange::Kind::Made, step, 100, Symbol("cpu"), &site_at(1)}};
    if (step == 10) {
      call.memory.push_back({MemoryChange::Kind::Made, 99, 5000, Symbol("cpu"), &site_at(1)});
      call.memory.back().is_restated = true;
    }
    memory.add(call);
  }
  CHECK(memory.growing(3).at(0)->bytes_per_iteration() == 100);
}

}  // namespace
}  // namespace simple_trace::model
