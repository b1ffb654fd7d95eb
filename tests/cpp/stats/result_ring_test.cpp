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
  Letter(char text, size_t bytes, uint64_t on_stream) : PendingRead(0), sent(bytes, text) {
    stream = {on_stream, [](Wait /*how*/) { return false; }};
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

  std::shared_ptr<Letter> expect(char text, size_t bytes, uint64_t stream = 0) {
    auto letter = std::make_shared<Letter>(text, bytes, stream);
    letter->address = ring.expect(letter, bytes);
    return letter;
  }
  Gap outcome_of(Letter& letter, Wait how) {
    ring.wait(letter, how);
    return ring.gap_of(letter);
  }
};

}  // namespace

TEST_CASE_METHOD(SmallInbox, "parcels that arrive in any order never overwrite each other") {
  std::mt19937 random(11);
  std::vector<std::shared_ptr<Letter>> all;
  for (int i = 0; i < 3000; ++i) {
    const auto letter = expect(static_cast<char>(i), 1 + random() % 900, random() % 3);
    REQUIRE((letter->address && !ring.ready(*letter)));
    if (random() % 2 == 0) {
      letter->deliver();
    } else {
      letter->stream.finish = [late = letter.get()](Wait /*how*/) { return late->deliver(), true; };
    }
    all.push_back(letter);
  }
  for (const auto& letter : all) {
    REQUIRE(outcome_of(*letter, Wait::AtEnd) == Gap::None);
    REQUIRE(letter->received == letter->sent);
  }
}

TEST_CASE_METHOD(SmallInbox, "a silent device keeps its place, and is heard when it answers") {
  const auto slow = expect('a', 1500);
  CHECK(outcome_of(*slow, Wait::AtEnd) == Gap::NeverArrived);
  const auto refused = expect('b', 1500);
  CHECK((!refused->address && outcome_of(*refused, Wait::InOp) == Gap::NeverArrived));
  slow->deliver();
  CHECK(expect('c', 1500)->address);
  CHECK(slow->received == slow->sent);
}

TEST_CASE_METHOD(SmallInbox, "what arrived before a device failed is kept") {
  const auto before = expect('a', 8);
  const auto after = expect('b', 8);
  before->deliver();
  ring.device_failed();
  CHECK((outcome_of(*before, Wait::AtEnd) == Gap::None && before->received == before->sent));
  CHECK(outcome_of(*after, Wait::AtEnd) == Gap::DeviceError);
}

TEST_CASE_METHOD(SmallInbox, "a place that was given up is kept for as long as it may be written") {
  const auto lost = expect('a', 1500);
  ring.device_failed();
  const auto beside = expect('b', 8);
  CHECK(!expect('c', 1500, 1)->address);
  lost->deliver();
  CHECK(!ring.ready(*beside));
  beside->deliver();
  CHECK(expect('d', 1500)->address);
  CHECK((beside->received == beside->sent && lost->received.empty()));
}

TEST_CASE_METHOD(SmallInbox, "a stream that is stuck leaves room for the others") {
  int waits = 0;
  for (auto stuck = expect('a', 8); stuck->address; stuck = expect('a', 8))
    stuck->stream.finish = [&](Wait /*how*/) { return ++waits, false; };
  CHECK(waits == 1);
  for (int i = 0; i < 100; ++i) {
    const auto letter = expect('b', 100, 1);
    REQUIRE(letter->address);
    letter->deliver();
  }
  CHECK(waits == 1);
}

TEST_CASE_METHOD(SmallInbox, "a parcel larger than the inbox is refused") {
  const auto letter = expect('a', memory.size());
  CHECK((!letter->address && outcome_of(*letter, Wait::InOp) == Gap::Unreadable));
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
