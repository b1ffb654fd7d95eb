#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "event/call.h"
#include "event/dump_store.h"
#include "event/exception_event.h"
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
struct PyWeakRef {
  const std::atomic<uint64_t>* deaths = nullptr;  // of the objects that have had its address
  uint64_t deaths_before = 0;

  [[nodiscard]] bool alive() const { return deaths != nullptr && *deaths == deaths_before; }
  bool operator==(const PyWeakRef&) const = default;
};

// What the calling thread's Python frames say, up to the start of any backward pass.
struct PythonStack {
  enum class ModuleCall : uint8_t { None, Unmarked, Marked };

  const Site* site = &kUnknownSite;
  Symbol label{};       // of a function of torch's among them: see event/where.h
  bool exists = false;  // it is one of Python's threads
  bool in_checkpoint = false;
  const Site* reentrant_checkpoint = nullptr;  // the line that began one whose forward is running
  bool in_backward = false;     // the frame that started a backward pass is among them
  bool in_optimizer = false;    // and likewise that of an optimizer's step()
  bool in_grad = false;         // or of autograd.grad()
  bool receives_batch = false;  // see PythonHooks::receives_batch
  ModuleCall outermost_call = ModuleCall::None;
};

// The outermost module call that is running on a thread.
struct ModelCall {
  const Site* site = &kUnknownSite;  // the line that made it
  bool is_in_eval = false;           // see TrainingEvent's flags for these two
  bool layer_is_in_eval = false;

  bool operator==(const ModelCall&) const = default;
};

// The optimizer whose step() is running on a thread. Tensors are the addresses of TensorImpls.
struct SteppingOptimizer {
  struct State {
    void* parameter;
    Symbol key;  // "exp_avg"
    void* tensor;
  };

  PyWeakRef optimizer;
  std::vector<void*> parameters;  // those in its groups at this moment
  std::vector<double> rates;      // one for each of them; NaN unless it is a Python number
  std::vector<State> states;
};

// The parameters that one DistributedDataParallel keeps equal on some ranks.
struct Replica {
  std::vector<void*> parameters;  // only addresses, since they may die
  std::vector<int> ranks;
  bool has_hook = false;
};

// Either is empty if Python has none, and both are on a thread that Python has never seen.
struct PythonNames {
  std::string thread;
  std::string process;  // of a child of `multiprocessing`
};

// An object in the arguments of a module.
struct PythonValue {
  // An Unsaved one has only the name of its class.
  enum class Kind : uint8_t { Leaf, List, Tuple, Dict, Unsaved };

  Kind kind = Kind::Leaf;
  std::variant<std::monostate, bool, int64_t, double, std::string, void*>
      leaf{};                        // or a TensorImpl
  std::vector<PythonValue> items{};  // in a dict, each key is followed by its value
};

// Set by the Python binding.
struct PythonHooks {
  // The class name of a Python object. Needs no interpreter lock.
  std::string_view (*class_name)(const void* object);
  // With `in_backward`, the outermost module gets the path that it had in the forward pass.
  PythonStack (*read_stack)(bool in_backward);
  // The modules' flags are read only once for each line and `occasion`, since that takes the lock.
  ModelCall (*model_call)(uint64_t occasion);
  // The line that called backward(), on whichever thread. It is unknown if several lines have.
  const Site& (*backward_caller)();
  // Whether a DataLoader is unpacking what a worker has sent. It is quicker than read_stack().
  bool (*receives_batch)();
  // Marks the frame of the outermost module call, so that the next such call can be told from it.
  void (*mark_module_call)();
  // Its tensors stay alive while `use` runs.
  void (*with_stepping_optimizer)(bool with_states,
                                  const std::function<void(const SteppingOptimizer&)>& use);
  // Whether the test is true of a parameter of some living optimizer, or that cannot be told.
  bool (*may_an_optimizer_hold)(const std::function<bool(void*)>& test);
  // Whether a Python object is an nn.Parameter. Needs no interpreter lock.
  bool (*is_parameter)(const void* object);
  // Calls DispatchHooks::name_parameter for the modules that this thread's frames refer to, or only
  // for the innermost. Returns how many modules and parameters that were, or nothing while a module
  // is being constructed, since that does not have its parent yet.
  std::optional<size_t> (*name_visible_parameters)(bool only_innermost);
  // Visits the TensorImpls that the running autograd node has saved.
  void (*for_each_saved_tensor)(const std::function<void(void*)>& visit);
  // The job's ranks that make up the process group with this name, or none if it is unknown.
  std::vector<int> (*ranks_of_group)(std::string_view name);
  PythonNames (*python_names)();
  // Gives the class, `args` and `kwargs` of the outermost module call as a dict, whose tensors stay
  // alive while `use` runs.
  void (*with_module_inputs)(const std::function<void(const PythonValue&)>& use);
  // The TensorImpl that holds a DTensor's values on this rank, or null for any other object.
  void* (*local_part_of)(const void* object);
  // See TensorInfo::placements. Empty for any other object.
  Symbol (*placements_of)(const void* object);
  // The wrappers that this thread's frames refer to. It needs the interpreter lock.
  std::vector<Replica> (*visible_replicas)();
  // See session/tasks.h. The first changes when the thread changes its task, and needs no lock.
  uint64_t (*context_version)();
  std::vector<uint64_t> (*task_scopes)();
};
extern std::atomic<const PythonHooks*> python_hooks;

// The capture layer's table of the storages that one session's ops have used.
struct UsedStorages {
  virtual ~UsedStorages() = default;
  virtual void add_living_to(std::vector<uint64_t>& storages) const = 0;

  bool has_news = false;  // an op has used one since this was last cleared
};

// Where the capture layer keeps its table of living storages. Use it under process::mutex().
struct MemoryAccount {
  std::shared_ptr<void> living_storages;
};

// Set by the capture layer when it is loaded.
struct DispatchHooks {
  // Starts or stops following steps, intercepting ops, and counting what kernels allocate. Throws
  // if that is impossible.
  void (*set_active)(bool follows_steps, bool intercepts, bool counts_scratch);
  // Tags the calling thread, and the work it launches, for `this_thread`. Returns the tag.
  uint64_t (*tag_thread)();
  // The calling thread's own tag, after those of the threads that launched its current work.
  std::vector<uint64_t> (*thread_tags)();
  // Extends the calling thread's NoTraceGuard to the work that it launches, or ends that.
  void (*mute_launched_work)(bool muted);
  // Keeps the dispatch key off the calling thread, or lets it back on. Returns the old setting.
  bool (*suppress_key)(bool suppressed);
  const char* (*key_name)();
  // Returns null if the call is not traced, and otherwise a handle for one of the two that follow.
  void* (*enter_outside)(const OutsideOp& op, std::span<const OutsideValue> arguments);
  void (*leave_outside)(void* running, std::span<const OutsideValue> results);
  void (*leave_outside_raising)(void* running, std::string_view message);
  // Gives a call, as JSON, and its live results to the Python check that is running.
  void (*observe)(const std::string& call, std::span<void* const> results);
  void (*name_parameter)(void* tensor, Symbol name);
  void (*note_buffer)(void* tensor);
  void (*describe_parameter)(void* tensor, TensorInfo& out);
  // Adds what is known about the autograd node that failed last, if no other has run since.
  void (*add_failed_node)(ExceptionEvent& exception);
  std::unique_ptr<DumpStore> (*make_dump_store)();
  // The capture of a graph has begun (1) or ended (-1).
  void (*count_captures)(int change);
};
extern std::atomic<const DispatchHooks*> dispatch_hooks;

}  // namespace simple_trace
