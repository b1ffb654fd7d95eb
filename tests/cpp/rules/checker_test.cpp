#include "check/checker.h"

#include "catch.h"

// A namespace of its own keeps the example apart from a copy that a reader has put in csrc/rules/.
namespace manual {
using namespace ::simple_trace;
using namespace ::simple_trace::rules;
#include "../../../examples/rule/fp16_range.cpp"  // NOLINT(bugprone-suspicious-include)
}  // namespace manual

namespace simple_trace::rules {
namespace {

constexpr const RuleInfo* kExampleRules[] = {&manual::simple_trace::rules::kFp16Range};
constexpr Analysis kExample{kExampleRules, {.training = true}};

// Runs the example rule on made-up calls.
struct ExampleRun {
  explicit ExampleRun(const std::vector<std::string>& ignore = {})
      : setup{.ignored = std::make_shared<IgnoreList>(ignore, kExampleRules), .is_live = true} {}

  void compute(double value, int line, int32_t rank = process::kNoRank) {
    Call call{.op = &Op::intern(Symbol("aten::mul"), Symbol("CPU"), Op::kTorchKernel),
              .thread = {1, 1, rank},
              .where = {.phase = Phase::Forward,
                        .site = &Site::intern({.file = Symbol("src/train.py"), .line = line})}};
    run.begin(call);
    call.results.add(Value::Kind::Tensor).tensor = {
        .dtype = Symbol("float32"), .storage = 1, .stats = {.summary = {{.max = value}}}};
    run.end(call);
  }

  std::vector<int> reported_lines() {
    std::vector<int> lines;
    for (const Finding& one : checker.findings.take())
      lines.push_back(one.calls.at(0).call.where.site->line);
    return lines;
  }

  Setup setup;
  model::Run run{kExample.parts};
  Checker checker{kExample, setup, run};
};

TEST_CASE("a rule reports each line once, under its name, and again in a new cell") {
  ExampleRun example;
  example.compute(1e4, 1);
  example.compute(1e5, 2);
  example.compute(1e6, 2);
  const std::vector<Finding> found = example.checker.findings.take();
  REQUIRE(found.size() == 1);
  CHECK(finding_text(found[0]).ends_with(
      "  rule     fp16_range (see simple-trace explain fp16_range)\n"
      "  to drop  ignore=train.py:2\n"));
  example.checker.report_again(/*is_new_cell=*/true);
  example.compute(1e5, 2);
  CHECK(example.reported_lines() == std::vector{2});
}

TEST_CASE("a rule that has too many findings says so") {
  ExampleRun example;
  for (int line = 1; line <= 21; ++line) example.compute(1e5, line);
  CHECK(example.reported_lines().size() == 20);
  REQUIRE(example.run.coverage.skips().size() == 1);
  CHECK(example.run.coverage.skips()[0].rule == "fp16_range");
}

TEST_CASE("ignore= takes a rule, a line or both, and knows whether it has matched") {
  using Lines = std::vector<int>;
  const auto [value, left] = GENERATE(table<std::string, Lines>({
      {"fp16_range", {}},
      {" FP16_Range ", {}},
      {"train.py", {}},
      {"train.py:2", {1}},
      {"fp16_range:train.py", {}},
      {"fp16_range : src/*.py : 1", {2}},
      {"fp16_range:train.py:3", {1, 2}},
      {"fp16", {1, 2}},
  }));
  CAPTURE(value);
  ExampleRun example({value});
  example.compute(1e5, 1);
  example.compute(1e5, 2);
  CHECK(example.reported_lines() == left);
  CHECK(example.setup.ignored->has_matched(value) == (left.size() < 2));
  CHECK_THROWS_AS(ExampleRun({"fp16_range:"}), std::invalid_argument);
}

TEST_CASE("the ranks that have one finding share it") {
  ExampleRun example;
  JobChecker job(kExample, example.setup, example.run);
  for (const int rank : {0, 1, 2}) {
    ExampleRun own;
    own.compute(1e5, rank == 1 ? 2 : 1, rank);
    job.add(own.checker.take_recording());
  }
  Report report;
  job.finish(report);
  REQUIRE(report.findings.size() == 2);
  CHECK(report.findings[0].extra_json["other_ranks"] == std::vector{2});
  CHECK_FALSE(report.findings[1].extra_json.contains("other_ranks"));
}

}  // namespace
}  // namespace simple_trace::rules
