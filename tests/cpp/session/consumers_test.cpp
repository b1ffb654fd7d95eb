#include "session/consumers.h"

#include "catch.h"

namespace simple_trace {
namespace {

Needs needs_for(std::string_view request) {
  return needs_of(parse_request(request).options.value());
}

TEST_CASE("an analysis alone gathers only what it needs, and makes no device wait") {
  const Needs needs = needs_for("nan,hashes");
  CHECK((needs.details.figures.summary && needs.details.where && needs.input_figures));
  CHECK_FALSE((needs.details.figures.hash || needs.view_figures || needs.kernel_insides));
  CHECK_FALSE((needs.waits_for_devices || needs.may_raise));
  CHECK(needs_for("nan=raise").may_raise);
}

TEST_CASE("consumers together get the union of their needs") {
  const Needs text = needs_for("nan=0,timing");
  CHECK((text.waits_for_devices && text.kernel_insides && text.details.timing));
  CHECK_FALSE((text.details.shapes || text.input_figures));
  const Needs both = needs_for("nan,output=stdout");
  CHECK((both.waits_for_devices && both.view_figures && both.input_figures && both.details.shapes));
  const Needs recording = needs_for("output=run.trace,hashes,where=0");
  CHECK((recording.details.figures == values::Wanted{.hash = true, .sketch = true}));
  CHECK_FALSE((recording.waits_for_devices || recording.details.where));
}

}  // namespace
}  // namespace simple_trace
