#include "base/escaping.h"

#include "catch.h"

namespace simple_trace {

TEST_CASE("controls are escaped, and other text is left as it is") {
  CHECK(escaped("a\nb\x1b\x7f \u009b \u202e") == R"(a\nb\x1b\x7f \x9b \u202e)");
  CHECK(escaped_lines("a\nb\r") == "a\nb\\x0d");
  CHECK(escaped_json("[\"\u009b\"]") == R"(["\u009b"])");
  // Both of these have a byte from the range of C1 in their encoding.
  CHECK(escaped("\u00db\u8ffd") == "\u00db\u8ffd");
  CHECK(escaped("\x9b \xe2\x80") == "\\x9b \xe2\\x80");
}

}  // namespace simple_trace
