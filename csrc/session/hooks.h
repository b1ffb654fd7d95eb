#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "event/call.h"
#include "event/where.h"

namespace simple_trace {

// Work that bypasses the dispatcher, which the Python package reports as a call: a compiled graph,
// a fused kernel, a probe's output.
struct OutsideOp {
  struct Argument {
    Symbol name;
    bool written = false;
  };

  const Op* op = nullptr;
  std::vector<Argument> arguments;  // any further ones have no name, and are only read
  Values extras;                    // shown after the arguments
  const Site* site = nullptr;       // its own source lines, if it has any
};

// A tensor is given as the address of its TensorImpl.
using OutsideValue = std::variant<std::monostate, int64_t, double, void*>;

// The core is built without torch and Python, so those layers plug in through the hooks below.

// Tells whether a Python object is still alive, without keeping it alive.
struct Watched {
  const std::atomic<uint64_t>* deaths = nullptr;  // of the objects that have had its address
  uint64_t deaths_before = 0;

  [[nodiscard]] bool alive() const { return deaths != nullptr && *deaths == deaths_before; }
  bool operator==(const Watched&) const = default;
};

// What the calling thread's Python frames say, up to the start of any backward pass.
struct PythonStack {
  enum class ModuleCall : uint8_t { None, Unmarked, Marked };

  const Site* site = &kUnknownSite;
  bool in_checkpoint = false;
  bool printing = false;  // torch is turning a tensor into text
  ModuleCall outermost_call = ModuleCall::None;
};

// Set by the Python binding.
struct Host {
  // The class name of a Python object. Needs no interpreter lock.
  std::string_view (*class_name)(const void* object);
  // With `in_backward`, the outermost module gets the path that it had in the forward pass.
  PythonStack (*read_stack)(bool in_backward);
  // Marks the frame of the outermost module call, so that the next such call can be told from it.
  void (*mark_module_call)();
  // The optimizer whose step() is running on this thread.
  Watched (*stepping_optimizer)();
};
extern std::atomic<const Host*> host;

// Set by the dispatch layer when it is loaded.
struct Capture {
  // Starts or stops following steps, and intercepting ops. Throws if that is impossible.
  void (*set_active)(bool follows_steps, bool intercepts);
  // Marks the calling thread, and the work it launches, for `this_thread`. Returns the mark.
  uint64_t (*mark_thread)();
  // Extends the calling thread's NoTraceGuard to the work that it launches, or ends that.
  void (*mute_launched_work)(bool muted);
  // Keeps the dispatch key off the calling thread, or lets it back on. Returns the old setting.
  bool (*hold_key_down)(bool down);
  const char* (*key_name)();
  // Returns null if the call is not traced, and otherwise a handle for one of the two that follow.
  void* (*enter_outside)(const OutsideOp& op, std::span<const OutsideValue> arguments);
  void (*leave_outside)(void* running, std::span<const OutsideValue> results);
  void (*leave_outside_raising)(void* running, std::string_view message);
  // Gives a call, as JSON, and its live results to the Python check that is running.
  void (*observe)(const std::string& call, std::span<void* const> results);
};
extern std::atomic<const Capture*> capture;

}  // namespace simple_trace
