#include "event/op_facts.h"

#include "catch.h"

namespace simple_trace {

TEST_CASE("a name in the table covers the op's overloads, and its in-place and foreach forms") {
  for (const char* name : {"aten::div", "aten::div_.Tensor", "aten::_foreach_div_.ScalarList"})
    CHECK(Facts::of(name).has(Fact::Div));
  CHECK(Facts::of("aten::_foreach_copy_").has(Fact::Overwrites));
  CHECK_FALSE(Facts::of("aten::copy").has(Fact::Overwrites));
}

TEST_CASE("no op is judged by a part of its name") {
  CHECK_FALSE(Facts::of("mylib::div").has(Fact::Div));
  CHECK_FALSE(Facts::of("mylib::normalize").has(Fact::Random));
  CHECK_FALSE(Facts::of("aten::_standard_gamma_grad").has(Fact::Random));
  CHECK_FALSE(Facts::of("aten::copysign.Tensor").has(Fact::Copies, Fact::FillsWithArgument));
  CHECK_FALSE(Facts::of("aten::expand_copy").has(Fact::Saturates));
  CHECK_FALSE(Facts::of("aten::asinh").has(Fact::OverflowsBothWays));
  CHECK_FALSE(Facts::of("aten::empty_cache").has(Fact::Allocates));
  CHECK_FALSE(Facts::of("").has(Fact::Aten));
}

}  // namespace simple_trace
