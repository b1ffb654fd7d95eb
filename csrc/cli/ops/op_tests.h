#pragma once

#include <string>

#include "summary/signatures.h"

namespace simple_trace::cli {

struct OpTests {
  std::string source;  // of a pytest file
  size_t count = 0;
};

OpTests write_op_tests(const std::vector<OpSignature>& signatures);

}  // namespace simple_trace::cli
