#include <numeric>

#include "catch.h"
#include "event/rank_list.h"
#include "model/mismatch.h"
#include "rules/registry.h"

namespace simple_trace::rules {
namespace {

constexpr int64_t kSecondNs = 1'000'000'000;

// A job of any size, whose ranks have all been silent for a minute.
class PretendJob {
 public:
  explicit PretendJob(int size) {
    std::vector<int> all(size);
    std::iota(all.begin(), all.end(), 0);
    use_ = {Symbol("0"), Symbol(encode_ranks(all))};
  }

  // The rank reduces a tensor of each size, the first as the group's collective number `first`.
  void add_rank(int rank, const std::vector<int64_t>& sizes, uint64_t first = 0,
                int64_t ns_between = 0) {
    model::Process process{
        .details = {.exceptions = true},
        .rank = rank,
        .exit = {.kind = recording::ProcessExit::Kind::Running, .alive_ns = 60 * kSecondNs}};
    Call call{.op = &Op::intern(Symbol("c10d::allreduce_"), Symbol("CPU"), Op::kCollective),
              .thread = {rank + 1, rank + 1, rank},
              .group = use_};
    TensorInfo& tensor = call.arguments.add(Value::Kind::Tensor).tensor;
    for (call.group.ordinal = first; const int64_t size : sizes) {
      tensor.shape = {size};
      process.last.begin(call);
      process.groups.add(call, run_.coverage);
      call.time_ns += ns_between;
      ++call.group.ordinal;
    }
    checker_.add({std::move(process)});
  }

  [[nodiscard]] std::optional<model::Mismatch> mismatch() const {
    const std::vector<model::Mismatch> all = find_mismatches(checker_.job());
    return all.empty() ? std::nullopt : std::optional(all.front());
  }
  [[nodiscard]] const model::Group& group() const {
    return checker_.job().groups.all.begin()->second;
  }
  std::optional<Finding> hang() {
    Report report;
    checker_.finish(report);
    const auto found = std::ranges::find(report.findings, "hang", &Finding::rule);
    return found != report.findings.end() ? std::optional(*found) : std::nullopt;
  }

 private:
  GroupUse use_;
  Setup setup_{.ignored = ignoring({})};
  model::Run run_{kCheck.parts};
  JobChecker checker_{kCheck, setup_, run_};
};

TEST_CASE("among a thousand ranks, the report is short and names the one that is behind") {
  PretendJob job(1000);
  for (int rank = 0; rank < 1000; ++rank)
    job.add_rank(rank, std::vector<int64_t>(rank == 617 ? 2 : 3, 8));
  CHECK_FALSE(job.mismatch());
  const Finding hang = job.hang().value();
  CHECK(hang.message.find("ranks 0-616, 618-999 wait for rank 617") != std::string::npos);
  CHECK_FALSE(hang.certain);
  CHECK(hang.fields.size() < 10);
}

TEST_CASE("the odd rank comes first, even if it is the one that the others are compared with") {
  PretendJob job(4);
  for (int rank = 0; rank < 4; ++rank) job.add_rank(rank, {1, 2, rank == 0 ? 4 : 3, rank});
  const model::Mismatch mismatch = job.mismatch().value();
  CHECK((mismatch.ordinal == 2 && mismatch.certain));
  CHECK(mismatch.sides.at(0).ranks == std::vector{0});
  CHECK(mismatch.sides.at(1).ranks == std::vector{1, 2, 3});
}

TEST_CASE("recordings that begin at different collectives are compared where they overlap") {
  PretendJob job(3);
  job.add_rank(0, {4, 5, 6}, 4);
  job.add_rank(1, {2, 3, 4, 5, 6}, 2);
  CHECK_FALSE(job.mismatch());
  job.add_rank(2, {5, 7}, 5);
  CHECK(job.mismatch().value().ordinal == 6);
}

TEST_CASE("a long job keeps only its newest collectives, and counts those that it cannot compare") {
  PretendJob job(2);
  std::vector<int64_t> sizes(model::Group::kMostKept + 10, 1);
  job.add_rank(0, sizes);
  sizes.back() = 2;
  job.add_rank(1, sizes);
  CHECK(job.mismatch().value().ordinal == sizes.size() - 1);
  CHECK(job.group().not_compared() > 0);
}

TEST_CASE("a rank that has waited as long before is not stuck") {
  PretendJob job(2);
  job.add_rank(0, {1, 1, 1}, 0, /*ns_between=*/20 * kSecondNs);
  job.add_rank(1, {1, 1});
  CHECK_FALSE(job.hang());
}

}  // namespace
TEST_CASE("a rank is used to the waits that follow its collectives, wherever the host blocks") {
  const auto is_stuck_after_slow = [](const char* name) {
    model::Rank rank{.exit = {.kind = recording::ProcessExit::Kind::Running}};
    const Call collective{
        .op = &Op::intern(Symbol("c10d::allreduce_"), Symbol("CUDA"), Op::kCollective),
        .group = {Symbol("0")}};
    rank.last.begin(collective);
    rank.last.begin(collective);
    Call slow{.op = &Op::intern(Symbol(name), Symbol("CUDA"), 0), .time_ns = 1};
    rank.last.begin(slow);
    slow.time_ns = 10 * kSecondNs;
    rank.last.begin(slow);
    rank.exit.alive_ns = 25 * kSecondNs;
    return rank.is_stuck();
  };
  CHECK((!is_stuck_after_slow("aten::item") && is_stuck_after_slow("aten::mm")));
}

}  // namespace simple_trace::rules
