#include "session/consumers.h"

#include "catch.h"

namespace simple_trace {
namespace {

Needs needs_for(std::string_view request) {
  return needs_of(parse_request(request).options.value());
}

TEST_CASE("an analysis alone gathers only what it needs, and makes no device wait") {
  const Needs needs = needs_for("nan,hashes");
  CHECK((needs.details.stats.summary && needs.details.where && needs.input_stats));
  CHECK_FALSE((needs.details.stats.hash || needs.view_stats || needs.kernel_insides));
  CHECK_FALSE((needs.waits_for_devices || needs.may_raise));
  CHECK(needs_for("nan=raise").may_raise);
}

TEST_CASE("consumers together get the union of their needs") {
  const Needs text = needs_for("nan=0,timing");
  CHECK((text.waits_for_devices && text.kernel_insides && text.details.timing));
  CHECK_FALSE((text.details.shapes || text.input_stats));
  const Needs both = needs_for("nan,output=stdout");
  CHECK((both.waits_for_devices && both.view_stats && both.input_stats && both.details.shapes));
  const Needs recording = needs_for("output=run.trace,hashes,where=0");
  CHECK((recording.details.stats == stats::Wanted{.hash = true, .sketch = true}));
  CHECK_FALSE((recording.waits_for_devices || recording.details.where));
}

}  // namespace
}  // namespace simple_trace
