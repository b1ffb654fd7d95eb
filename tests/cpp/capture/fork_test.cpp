// A child that is forked while another thread holds the lock on torch's callbacks does not hang.

#include <ATen/ops/ones.h>
#include <ATen/record_function.h>
#include <fcntl.h>
#include <simple_trace/simple_trace.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <future>
#include <thread>

#undef CHECK  // c10's logging has one too
#include "catch.h"
#include "scratch_folder.h"

namespace {

namespace st = simple_trace;
using namespace std::chrono_literals;

// A thread that stops inside torch's lock, at the allocation that copies the callbacks. A real
// thread stops there too, because fork() holds malloc's locks.
class LockHolder {
 public:
  explicit LockHolder(std::chrono::milliseconds longest) : longest_(longest) {
    REQUIRE(holds_.get_future().wait_for(60s) == std::future_status::ready);
  }
  ~LockHolder() { may_go_on_.set_value(); }
  LockHolder(const LockHolder&) = delete;
  LockHolder& operator=(const LockHolder&) = delete;

  static void before_allocation() {
    if (LockHolder* holder = std::exchange(stops_at_allocation_, nullptr)) {
      holder->holds_.set_value();
      holder->told_to_go_on_.wait_for(holder->longest_);
    }
  }

 private:
  static inline thread_local LockHolder* stops_at_allocation_ = nullptr;
  std::chrono::milliseconds longest_;
  std::promise<void> holds_;
  std::promise<void> may_go_on_;
  std::future<void> told_to_go_on_ = may_go_on_.get_future();
  std::jthread thread_{[this] {
    at::get_record_function_tls_();  // whatever a new thread allocates comes first
    stops_at_allocation_ = this;
    at::set_record_function_tls_({});
  }};
};

// What the child wrote to stderr, which is also where these tests send the trace.
template <class Work>
std::vector<std::string> said_by_child(const Work& work) {
  const ScratchFolder folder;
  const int pid = fork();
  if (pid == 0) {
    alarm(60);
    dup2(creat((folder / "stderr").c_str(), 0600), STDERR_FILENO);
    work();
    _exit(0);
  }
  int status = -1;
  waitpid(pid, &status, 0);
  REQUIRE(status == 0);
  return read_lines(folder / "stderr");
}

}  // namespace

void* operator new(size_t size) {
  LockHolder::before_allocation();
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(size);
}
void operator delete(void* memory) noexcept {
  std::free(memory);
}
void operator delete(void* memory, size_t /*size*/) noexcept {
  std::free(memory);
}

TEST_CASE("a child's first op is traced though its parent ran none after switching on") {
  const st::TraceGuard guard{{.output = "stderr"}};
  const LockHolder holder(300ms);
  const auto lines = said_by_child([] { at::ones({2}); });
  CHECK(count(lines, "Call into OP: aten::ones") == 1);
  CHECK(count(lines, "simple-trace:") == 0);
}

TEST_CASE("a child can mute and switch tracing, whether or not torch's lock is stuck") {
  const bool is_stuck = GENERATE(false, true);
  const at::Tensor sparse = at::ones({2}).to_sparse();  // it is read with ops of the tracer's own
  const st::TraceGuard guard{{.output = "stderr"}};
  at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
  std::optional<LockHolder> holder;
  if (is_stuck) holder.emplace(100s);

  const auto lines = said_by_child([&] {
    {
      const st::NoTraceGuard muted;
      at::ones({2});
    }
    st::disable_simple_trace();
    at::ones({2});
    if (at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value() != is_stuck)
      _exit(2);
    st::enable_simple_trace({.output = "stderr", .this_thread = true});
    st::enable_simple_trace({.norms = true, .output = "stderr"});
    sparse.neg();
    st::disable_simple_trace();
  });
  CHECK(count(lines, "aten::ones") == 0);
  CHECK(count(lines, "Call into OP: aten::neg ") == 1);
  CHECK(count(lines, "lock on torch's callbacks") == (is_stuck ? 1 : 0));
}
