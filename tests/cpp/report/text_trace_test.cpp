#include "report/text_trace.h"

#include <cmath>

#include "catch.h"

namespace simple_trace {
namespace {

Call nested_mm() {
  Call call;
  call.op = &Op::intern(Symbol("aten::mm"), Symbol("CPU"), 0);
  call.thread = {.pid = 47, .tid = 48};
  call.index = 3;
  call.depth = 1;
  return call;
}

std::string line_of(auto append, const Call& call, const TextStyle& style = {}) {
  std::string line;
  append(line, call, style);
  return line;
}

}  // namespace

TEST_CASE("lines have the documented columns") {
  Call call = nested_mm();
  CHECK(line_of(append_call_line, call) == "[47.48]   Call into OP: aten::mm -> CPU (#3)");
  CHECK(line_of(append_call_line, call, {.ipex = true}) ==
        "[        47.48]    Call  into  OP: aten::mm -> CPU (#3)");
  call.thread.rank = 2;
  CHECK(line_of(append_step_out_line, call) ==
        "[rank 2] [47.48]   Step out of OP: aten::mm -> CPU (#3)");
}

TEST_CASE("results show their statistics, and counts only where not zero") {
  Call call = nested_mm();
  call.results.add(Value::Kind::Tensor).tensor = {
      .dtype = Symbol("bfloat16"),
      .device = Symbol("cuda:1"),
      .shape = {8, 4},
      .strides = {1, 8},
      .stats = {stats::Summary{.norm = M_PI, .min = -1, .max = 1e20, .mean = 0.5, .neginf = 2},
                0xabc}};
  call.duration_ns = 1500;
  CHECK(line_of(append_step_out_line, call,
                {Details::of({.norms = true, .hashes = true, .timing = true})}) ==
        "[47.48]   Step out of OP: aten::mm -> CPU (#3) | bf16[8,4]@cuda:1 strides=[1,8] "
        "norm=3.1416 min=-1 max=1e+20 mean=0.5 -inf=2 hash=0000000000000abc | 1.50us");
}

TEST_CASE("a string argument cannot break its line or steer the terminal") {
  Call call = nested_mm();
  call.arguments.add(Value::Kind::String, Symbol("mode")).text = "a\nb\033[2J ü";
  CHECK(line_of(append_call_line, call, {Details::of({.shapes = true})})
            .ends_with(R"( | mode="a\nb\x1b[2J ü")"));
}

}  // namespace simple_trace
