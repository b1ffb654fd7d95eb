#include "capture/script_errors.h"

#include <torch/csrc/jit/runtime/interpreter.h>

#include <atomic>
#include <mutex>

namespace simple_trace::capture {
namespace {

// Change them under process::mutex().
std::atomic<int> threads_with_script_error{0};
bool rethrew_before = false;

class ScriptError final : public ThreadState::Part {
 public:
  static constexpr auto kSlot = ThreadState::kScriptErrors;

  ~ScriptError() override { set_under_way(false); }

  void set_under_way(bool now) {
    if (std::exchange(is_under_way_, now) == now) return;
    const std::lock_guard lock(process::mutex());
    bool& rethrows = FLAGS_torch_jit_enable_rethrow_caught_exception;
    if (now && threads_with_script_error++ == 0) rethrew_before = std::exchange(rethrows, true);
    if (!now && --threads_with_script_error == 0) rethrows = rethrew_before;
  }

 private:
  bool is_under_way_ = false;
};

}  // namespace

void let_error_through_script(ThreadState& thread) {
  if (torch::jit::in_torchscript_runtime()) thread.part<ScriptError>().set_under_way(true);
}

void stop_letting_errors_through(ThreadState& thread) {
  if (threads_with_script_error.load(std::memory_order_relaxed) > 0 &&
      !torch::jit::in_torchscript_runtime()) {
    thread.part<ScriptError>().set_under_way(false);
  }
}

}  // namespace simple_trace::capture
