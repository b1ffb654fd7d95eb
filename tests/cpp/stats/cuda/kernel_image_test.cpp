// The NVRTC that torch ships compiles the kernel. That needs no GPU.

#include "stats/cuda/kernel_image.h"

#include "catch.h"

namespace simple_trace::stats::cuda {

TEST_CASE("the kernel spills no registers on the oldest GPU, on sm_90 and on the newest") {
  const std::vector<int> known = supported_architectures();
  for (const int architecture : {known.front(), 90, known.back()}) {
    const Compiled compiled = compile_kernel(architecture, {"--ptxas-options=-v"});
    CAPTURE(architecture, compiled.log);
    CHECK(compiled.image.starts_with("\177ELF"));
    CHECK(compiled.log.find("'sm_" + std::to_string(architecture) + "'") != std::string::npos);
    const std::string_view log = compiled.log;
    const size_t frame = log.find(" bytes stack frame, 0 bytes spill stores, 0 bytes spill");
    REQUIRE(frame != std::string::npos);
    // For sm_100 and later, NVRTC 12.8 unpacks vectors of bytes on the stack. More than that would
    // be a copy of an array or of the launch.
    CHECK(std::stoi(compiled.log.substr(log.rfind(' ', frame - 1))) <=
          (architecture >= 100 ? 32 : 0));
    // It is all one function, so no other can spill.
    CHECK(log.find("stack frame") == log.rfind("stack frame"));
  }
}

TEST_CASE("a GPU newer than NVRTC gets PTX, and an older one is refused") {
  const std::vector<int> known = supported_architectures();
  CHECK(compile_kernel(known.back() + 10).image.find(".entry simple_trace_measure") !=
        std::string::npos);
  CHECK_THROWS_WITH(compile_kernel(10), "torch's NVRTC does not support sm_10");
}

}  // namespace simple_trace::stats::cuda
