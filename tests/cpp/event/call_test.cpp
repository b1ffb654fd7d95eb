#include "event/call.h"

#include "catch.h"

namespace simple_trace {

TEST_CASE("a value keeps nothing of the tensor that had its place before") {
  Values values;
  values.add(Value::Kind::Tensor).tensor = {
      .shape = {2}, .storage = 7, .in_graph = true, .role = Symbol("grad")};
  values.clear();
  const TensorInfo& stale = values.add(Value::Kind::Float).tensor;
  CHECK((stale.shape.empty() && stale.storage == 0 && !stale.in_graph && stale.role.empty()));
}

}  // namespace simple_trace
