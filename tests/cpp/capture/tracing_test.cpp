#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/ones.h>
#include <c10/core/CPUAllocator.h>
#include <simple_trace/simple_trace.h>
#include <torch/library.h>
#include <torch/nn/functional/loss.h>

#include <algorithm>
#include <future>
#include <thread>

#include "base/imported_function.h"

#undef CHECK  // c10's logging has one too
#include "catch.h"
#include "scratch_folder.h"

namespace {

namespace st = simple_trace;

template <class Work>
std::vector<std::string> trace_of(st::Options options, const Work& work) {
  const ScratchFolder folder;
  options.output = folder / "trace.txt";
  {
    const st::TraceGuard guard{options};
    work();
  }
  return read_lines(options.output);
}

// A tensor that only claims to be on the device, which is enough to dispatch on.
at::Tensor claiming(c10::DeviceType type, c10::DispatchKey key) {
  const c10::Storage storage({}, 0, c10::DataPtr(nullptr, c10::Device(type, 0)), nullptr, false);
  return at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), c10::DispatchKeySet(key),
                                                  caffe2::TypeMeta::Make<float>());
}

}  // namespace

TEST_CASE("a raw thread is traced from its first op, with what nests in it") {
  const auto lines = trace_of({}, [] { std::jthread([] { at::ones({2}); }); });
  REQUIRE(lines.size() == 6);
  CHECK(lines[0].ends_with("] Call into OP: aten::ones -> CompositeExplicitAutograd (#0)"));
  CHECK(lines[1].ends_with("]   Call into OP: aten::empty.memory_format -> CPU (#1)"));
}

TEST_CASE("torch looks up its callbacks through an entry that can be redirected") {
  static int lookups = 0;
  const auto* original = reinterpret_cast<const void*>(&at::getStepCallbacksUnlessEmpty);
  const st::ImportedFunction entry(original,
                                   "_ZN2at27getStepCallbacksUnlessEmptyENS_11RecordScopeE");
  entry.redirect_to(reinterpret_cast<const void*>(+[](at::RecordScope scope) {
    ++lookups;
    return at::getStepCallbacksUnlessEmpty(scope);
  }));
  at::ones({2});
  entry.redirect_to(original);
  at::ones({2});
  CHECK(lookups == 3);
}

TEST_CASE("counting memory leaves torch's allocator in place") {
  const ScratchFolder folder;
  const st::TraceGuard guard{{.output = folder / "run.trace", .memory = true}};
  CHECK(at::ones({2}).storage().allocator() == c10::GetDefaultCPUAllocator());
}

TEST_CASE("NoTraceGuard silences only its own thread") {
  const at::Tensor x = at::ones({2});
  const auto lines = trace_of({.depth = 1}, [&] {
    const st::NoTraceGuard quiet;
    x.neg();
    std::jthread([&] { x.exp(); });
  });
  CHECK(lines.size() == 2);
  CHECK(count(lines, "aten::exp") == 2);
}

TEST_CASE("this_thread follows launched work but not other threads") {
  const at::Tensor x = at::ones({2});
  const auto lines = trace_of({.depth = 1, .this_thread = true}, [&] {
    std::promise<void> done;
    at::launch([&] {
      x.exp();
      done.set_value();
    });
    done.get_future().wait();
    std::jthread([&] { x.neg(); });
  });
  CHECK(lines.size() == 2);
  CHECK(count(lines, "aten::exp") == 2);
}

TEST_CASE("an exception steps out and reaches the caller unchanged") {
  const at::Tensor x = at::ones({2});
  const auto lines = trace_of({}, [&] { CHECK_THROWS_AS(x.select(0, 5), c10::IndexError); });
  REQUIRE(lines.size() == 2);
  CHECK(contains(lines[1], "| raised: select(): index 5 out of range"));
}

TEST_CASE("nan=raise throws NonFiniteError once a NaN is read") {
  const st::TraceGuard guard{{.nan = "raise"}};
  const at::Tensor root = at::ones({1}).neg().sqrt();
  CHECK_THROWS_AS(root.item<float>(), st::NonFiniteError);
}

TEST_CASE("an inner guard leaves the outer one's check on, and any finding is a CheckError") {
  static_assert(std::is_base_of_v<st::CheckError, st::NonFiniteError>);
  const st::TraceGuard outer{{.check = "raise"}};
  const st::TraceGuard inner{{.output = "/dev/null"}};
  CHECK_THROWS_AS(at::ones({1}).neg().sqrt().item<float>(), st::NonFiniteError);
  try {
    torch::nn::functional::mse_loss(at::ones({4, 1}).requires_grad_(), at::ones({4}));
    FAIL("the broadcast was not raised");
  } catch (const st::CheckError& error) {
    CHECK(typeid(error) == typeid(st::CheckError));
  }
}

TEST_CASE("with RecordFunction off, an eager trace is the same") {
  const at::Tensor x = at::ones({2, 2}).requires_grad_();
  const auto step = [&] {
    x.mutable_grad().reset();
    x.matmul(x).sum().backward();
  };
  const auto expected = trace_of({.norms = true}, step);
  const at::DisableRecordFunctionGuard no_net;
  CHECK(trace_of({.norms = true}, step) == expected);
  CHECK(count(expected, "Call into OP: aten::mm") == 3);
}

TEST_CASE("kernels under the CUDA and XPU keys are intercepted and named") {
  torch::Library library(torch::Library::FRAGMENT, "naming", std::nullopt, __FILE__, __LINE__);
  library.def("which(Tensor x) -> int");
  library.impl("which", torch::dispatch(c10::DispatchKey::CUDA,
                                        [](const at::Tensor&) { return int64_t{1}; }));
  library.impl("which", torch::dispatch(c10::DispatchKey::XPU,
                                        [](const at::Tensor&) { return int64_t{2}; }));
  const auto which = c10::Dispatcher::singleton()
                         .findSchemaOrThrow("naming::which", "")
                         .typed<int64_t(const at::Tensor&)>();
  const auto lines = trace_of({.norms = true}, [&] {
    CHECK(which.call(claiming(c10::kCUDA, c10::DispatchKey::CUDA)) == 1);
    CHECK(which.call(claiming(c10::kXPU, c10::DispatchKey::XPU)) == 2);
  });
  REQUIRE(lines.size() == 4);
  CHECK(lines[0].ends_with("naming::which -> CUDA (#0) | f32[0]@cuda:0"));
  CHECK(lines[3].ends_with("naming::which -> XPU (#1) | 2"));
}
