#include <cstdlib>
#include <stdexcept>

#include "session/options.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  namespace st = simple_trace;
  st::Request request;
  try {
    request = st::parse_request({data, size});
  } catch (const std::invalid_argument&) {
    return 0;
  }
  // Options are spelt out and read again on their way to a child process.
  if (request.options &&
      option_items(normalised(*request.options)) != option_items(*request.options)) {
    std::abort();
  }
  return 0;
}
