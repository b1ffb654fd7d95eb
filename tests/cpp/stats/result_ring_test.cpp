#include "stats/result_ring.h"

#include <cstring>
#include <random>

#include "catch.h"
#include "stats/measure.h"

namespace simple_trace::stats {
namespace {

// Its contents are one byte, repeated. The test plays the device.
class Letter final : public PendingRead {
 public:
  Letter(char text, size_t bytes) : PendingRead(0), sent(bytes, text) {
    finish_stream = [](Wait /*how*/) { return false; };
  }

  void deliver() const {
    std::memcpy(address->contents, sent.data(), sent.size());
    *address->stamp = ResultRing::kStamp;
  }

  std::string sent;
  std::string received;
  std::optional<ResultRing::Address> address;

 private:
  void unpack(const std::byte* contents) override {
    received.assign(reinterpret_cast<const char*>(contents), sent.size());
  }
};

struct SmallInbox {
  alignas(uint64_t) std::array<std::byte, 2048> memory{};
  ResultRing ring{memory, std::chrono::milliseconds(2)};

  std::shared_ptr<Letter> expect(char text, size_t bytes) {
    auto letter = std::make_shared<Letter>(text, bytes);
    letter->address = ring.expect(letter, bytes);
    return letter;
  }
};

}  // namespace

TEST_CASE_METHOD(SmallInbox, "parcels that arrive in any order never overwrite each other") {
  std::mt19937 random(11);
  std::vector<std::shared_ptr<Letter>> all;
  for (int i = 0; i < 3000; ++i) {
    const auto letter = expect(static_cast<char>(i), 1 + random() % 900);
    REQUIRE((letter->address && !ring.ready(*letter)));
    if (random() % 2 == 0) {
      letter->deliver();
    } else {
      letter->finish_stream = [late = letter.get()](Wait /*how*/) { return late->deliver(), true; };
    }
    all.push_back(letter);
  }
  for (const auto& letter : all) {
    REQUIRE(ring.wait(*letter, Wait::AtEnd) == Gap::None);
    REQUIRE(letter->received == letter->sent);
  }
}

TEST_CASE_METHOD(SmallInbox, "a silent device keeps its place, and is heard when it answers") {
  const auto slow = expect('a', 1500);
  CHECK(ring.wait(*slow, Wait::AtEnd) == Gap::NeverArrived);
  const auto refused = expect('b', 1500);
  CHECK((!refused->address && ring.wait(*refused, Wait::InOp) == Gap::NeverArrived));
  slow->deliver();
  CHECK(expect('c', 1500)->address);
  CHECK(slow->received == slow->sent);
}

TEST_CASE_METHOD(SmallInbox, "what arrived before a device failed is kept") {
  const auto before = expect('a', 8);
  const auto after = expect('b', 8);
  before->deliver();
  ring.device_failed();
  CHECK((ring.wait(*before, Wait::AtEnd) == Gap::None && before->received == before->sent));
  CHECK(ring.wait(*after, Wait::AtEnd) == Gap::DeviceError);
}

TEST_CASE_METHOD(SmallInbox, "a parcel larger than the inbox is refused") {
  const auto letter = expect('a', memory.size());
  CHECK((!letter->address && ring.wait(*letter, Wait::InOp) == Gap::Unreadable));
}

TEST_CASE("zeros that are not read have the statistics of zeros that are") {
  const int64_t count = GENERATE(1, 2047, 2048, 300'001, 4097);
  const std::vector<float> zeros(count);
  const Wanted wanted{true, true, true};
  const int64_t stride = 1;
  const StridedView view{.data = zeros.data(),
                         .scalar = Scalar::Float32,
                         .sizes = {&count, 1},
                         .strides = {&stride, 1}};
  const Totals read = measure(view, wanted, nullptr);
  const Totals known = totals_of_zeros(count, wanted).value();
  CHECK(std::tie(known.hash, known.sketch, known.finite, known.min, known.max, known.squares) ==
        std::tie(read.hash, read.sketch, read.finite, read.min, read.max, read.squares));
}

}  // namespace simple_trace::stats
