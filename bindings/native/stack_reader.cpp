#include "stack_reader.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <set>
#include <unordered_map>
#include <vector>

#include "base/sweep.h"
#include "base/text.h"
#include "event/digest.h"
#include "frames.h"
#include "module_paths.h"
#include "module_tree.h"
#include "session/thread_state.h"
#include "source_text.h"
#include "torch_objects.h"
#include "watch.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

// A thread's caches start afresh at these sizes.
constexpr size_t kMaxCodes = 100'000;
constexpr size_t kMaxSites = 500'000;
constexpr size_t kMaxLineLength = 200;

struct CodeInfo {
  enum class Owner : uint8_t { Hidden, Package, User };
  enum class Role : uint8_t {
    None,
    ModuleCall,
    Forward,
    Checkpoint,
    ReentrantCheckpoint,
    RunBackward,
    Grad,
    Labelled,
    OptimizerStep,
    ReceivesBatch,
    Check
  };

  Owner owner = Owner::Hidden;
  Role role = Role::None;
  uint8_t label = 0;  // for Role::Labelled, an index into TorchObjects::labels
};

CodeInfo::Owner owner_of(const std::string& file) {
  using enum CodeInfo::Owner;
  const TorchObjects& torch = *torch_objects;
  const auto has = [&](const std::string& part) { return file.find(part) != std::string::npos; };
  if (std::ranges::any_of(torch.hidden_files, has)) return Hidden;
  if (has("/site-packages/") || has("/dist-packages/")) return Package;
  return file.starts_with(torch.standard_library) ? Hidden : User;
}

CodeInfo classify(PyCodeObject* code) {
  using Role = CodeInfo::Role;
  const TorchObjects& torch = *torch_objects;
  const nb::handle object(reinterpret_cast<PyObject*>(code));
  const std::string file = file_system_bytes(code->co_filename);
  const auto is_named = [&](const char* name) {
    return PyUnicode_CompareWithASCIIString(code->co_name, name) == 0;
  };
  const bool is_forward = is_named("forward");
  // A mode or a subclass passes on the call that the next frame made.
  const bool intercepts = is_named("__torch_function__");
  CodeInfo info{.owner = intercepts ? CodeInfo::Owner::Hidden : owner_of(file)};
  const auto labelled = std::ranges::find_if(torch.labels, [&](const LabelledFunction& one) {
    return one.file == file && is_named(one.name.c_str());
  });
  if (object.is(torch.module_call_code)) {
    info.role = Role::ModuleCall;
  } else if (object.is(torch.run_backward_code)) {
    info.role = Role::RunBackward;
  } else if (object.is(torch.grad_code)) {
    info.role = Role::Grad;
  } else if (object.is(torch.optimizer_step_code)) {
    info.role = Role::OptimizerStep;
  } else if (file.starts_with(torch.checks_folder)) {
    info.role = Role::Check;
  } else if (file == torch.checkpoint_file) {
    info.role = is_forward ? Role::ReentrantCheckpoint : Role::Checkpoint;
  } else if (labelled != torch.labels.end()) {
    info.role = Role::Labelled;
    info.label = static_cast<uint8_t>(labelled - torch.labels.begin());
  } else if (is_named("_try_get_data") && info.owner != CodeInfo::Owner::User) {
    info.role = Role::ReceivesBatch;  // torchdata's loader has a copy of this method of torch's
  } else if (is_forward) {
    info.role = Role::Forward;
  }
  return info;
}

struct Instruction {
  PyCodeObject* code = nullptr;
  int offset = 0;

  bool operator==(const Instruction&) const = default;
};

struct SiteKey {
  Symbol module;
  Instruction source;
  Instruction caller;

  bool operator==(const SiteKey&) const = default;

  // Give it the frames that are not hidden, innermost first.
  void add(const Instruction& at, CodeInfo::Owner owner) {
    if (source.code == nullptr) source = at;
    if (caller.code == nullptr && owner == CodeInfo::Owner::User) caller = at;
  }
};

struct SiteKeyHash {
  size_t operator()(const SiteKey& key) const {
    const auto of = [](const Instruction& at) {
      return reinterpret_cast<uintptr_t>(at.code) + at.offset;
    };
    return (of(key.source) * 31 + of(key.caller)) * 31 + key.module.id();
  }
};

// A notebook keeps its cells in linecache, for the sake of tracebacks.
Symbol cached_text(PyCodeObject* code, int line) {
  PyObject* module = PyDict_GetItemString(PyImport_GetModuleDict(), "linecache");
  const nb::handle cache = module != nullptr ? own_attribute(module, "cache") : nb::handle();
  PyObject* entry = PyDict_GetItem(as_dict(cache).ptr(), code->co_filename);
  const bool has_lines = entry != nullptr && PyTuple_Check(entry) && PyTuple_GET_SIZE(entry) == 4;
  PyObject* lines = has_lines ? PyTuple_GET_ITEM(entry, 2) : Py_None;
  if (!PyList_Check(lines) || line < 1 || line > PyList_GET_SIZE(lines)) return {};
  const char* text = PyUnicode_AsUTF8(PyList_GET_ITEM(lines, line - 1));
  PyErr_Clear();
  return Symbol::from_program(Symbol::Kind::SourceLine,
                              prefix(trimmed(text != nullptr ? text : ""), kMaxLineLength));
}

struct SourceLine {
  Symbol file;
  int line = 0;
  Symbol text;
};

SourceLine source_of(const Instruction& at) {
  if (at.code == nullptr) return {};
  const std::string name = file_system_bytes(at.code->co_filename);
  const int line = std::max(0, PyCode_Addr2Line(at.code, at.offset));
  if (access(name.c_str(), F_OK) == 0)
    return {Symbol::from_program(Symbol::Kind::File, name), line,
            fingerprint_of_line(at.code, name, line)};
  // Evaluated code has a quota of its own, so that it cannot crowd out real files.
  return {Symbol::from_program(Symbol::Kind::EvaluatedCode, name), line,
          cached_text(at.code, line)};
}

// Code is not kept alive, since a program may evaluate new code without end.
struct KnownCode {
  PyWeakRef code;
  CodeInfo info;

  [[nodiscard]] bool is_current() const { return code.alive(); }
};

struct KnownSite {
  const Site* site = nullptr;
  std::array<PyWeakRef, 2> codes{};

  [[nodiscard]] bool is_current() const {
    return site != nullptr && std::ranges::all_of(codes, [](const PyWeakRef& code) {
             return code == PyWeakRef{} || code.alive();
           });
  }
};

constexpr auto is_out_of_date = [](const auto& entry) { return !entry.second.is_current(); };

// It caches what it learns, so that a thread takes the interpreter lock only on a line that is new
// to it.
class StackReader final : public ThreadState::Part {
 public:
  static constexpr auto kSlot = ThreadState::kPythonStack;

  [[gnu::flatten]] PythonStack read(bool in_backward) {
    Reading reading = begin(/*keeps_last_path=*/in_backward);
    for_each_frame([&](const Frame& frame) {
      add(frame, frame.offset(), reading);
      return !(in_backward && reading.stack.in_backward);
    });
    return end(reading);
  }

  ModelCall model_call(uint64_t occasion) {
    Reading reading = begin(/*keeps_last_path=*/false);
    for_each_frame([&](const Frame& frame) {
      const size_t modules = modules_.size();
      add(frame, frame.offset(), reading);
      if (modules_.size() > modules) reading.key = {};
      return true;
    });
    const Site& site = site_of(reading.key);
    if (model_calls_.size() >= kMaxCodes) model_calls_.clear();
    const auto [known, is_new] = model_calls_.try_emplace(
        extend_hash(occasion, site.id,
                    reinterpret_cast<uintptr_t>(modules_.empty() ? nullptr : modules_.back())),
        &site);
    if (is_new && !modules_.empty()) with_interpreter([&] { read_flags(known->second); });
    return known->second;
  }

  bool receives_batch() {
    forget_dead_codes();
    bool does = false;
    for_each_frame([&](const Frame& frame) {
      does = info_of(frame.code()).role == CodeInfo::Role::ReceivesBatch;
      return !does;
    });
    return does;
  }

  // The frames of any thread, from this one outwards. It needs the interpreter lock.
  PythonStack read(nb::object frame) {
    Reading reading = begin(/*keeps_last_path=*/true);
    for (; !frame.is_none(); frame = frame.attr("f_back")) {
      const Frame inner = Frame::of(reinterpret_cast<PyFrameObject*>(frame.ptr()));
      add(inner, inner.offset(), reading);
    }
    return end(reading);
  }

  PythonStack read(PyTracebackObject* traceback) {
    std::vector<PyTracebackObject*> entries;
    for (; traceback != nullptr; traceback = traceback->tb_next) entries.push_back(traceback);
    Reading reading = begin(/*keeps_last_path=*/true);
    for (const PyTracebackObject* entry : entries | std::views::reverse)
      add(Frame::of(entry->tb_frame), entry->tb_lasti, reading);
    return end(reading);
  }

 private:
  struct Reading {
    PythonStack stack{.exists = true};
    SiteKey key{};
    std::optional<SiteKey> checkpoint{};
    ModulePaths::Entry entry;
  };

  // A new code object may have taken the address of one that died.
  void forget_dead_codes() {
    if (const uint64_t deaths = deaths_so_far(); std::exchange(deaths_, deaths) != deaths)
      recent_codes_.fill({});
  }

  Reading begin(bool keeps_last_path) {
    modules_.clear();
    forget_dead_codes();
    return {.entry = {.keeps_last_path = keeps_last_path}};
  }

  // Innermost frame first.
  void add(const Frame& frame, int offset, Reading& reading) {
    using enum CodeInfo::Role;
    const CodeInfo info = info_of(frame.code());
    if (info.owner != CodeInfo::Owner::Hidden) {
      if (reading.entry.caller == nullptr) reading.entry.caller = frame.code();
      reading.key.add({frame.code(), offset}, info.owner);
      if (reading.checkpoint) reading.checkpoint->add({frame.code(), offset}, info.owner);
    }
    switch (info.role) {
      case None: break;
      case ModuleCall:
      case Forward: note_module(frame, info.role == ModuleCall, reading); break;
      case ReentrantCheckpoint: reading.checkpoint.emplace(); [[fallthrough]];
      case Checkpoint: reading.stack.in_checkpoint = true; break;
      case RunBackward: reading.stack.in_backward = true; break;
      case Grad: reading.stack.in_grad = true; break;
      case Labelled: reading.stack.label = torch_objects.load()->labels[info.label].label; break;
      case OptimizerStep: reading.stack.in_optimizer = true; break;
      case ReceivesBatch: reading.stack.receives_batch = true; break;
      case Check: reading.entry.is_given = true; break;
    }
  }

  PythonStack end(Reading& reading) {
    // This takes the place of a lookup for each module and one for the site.
    uint64_t hash = extend_hash(Digest::kOfNothing, deaths_, modules_.size());
    if (!modules_.empty()) hash = extend_hash(hash, reading.entry.key());
    for (const Instruction& at : {reading.key.source, reading.key.caller})
      hash = extend_hash(hash, reinterpret_cast<uintptr_t>(at.code), at.offset);
    for (const PyObject* module : modules_)
      hash = extend_hash(hash, reinterpret_cast<uintptr_t>(module));
    auto& [known, site] = recent_sites_[hash % recent_sites_.size()];
    if (site == nullptr || known != hash) [[unlikely]] {
      reading.key.module = paths_.path_of(modules_, reading.entry);
      site = &site_of(reading.key);
      known = hash;
    }
    reading.stack.site = site;
    if (reading.checkpoint) reading.stack.reentrant_checkpoint = &site_of(*reading.checkpoint);
    return reading.stack;
  }

  void note_module(const Frame& frame, bool is_call, Reading& reading) {
    using enum PythonStack::ModuleCall;
    PyObject* self = frame.first_argument();
    if (!is_call && !is_instance(self, torch_objects.load()->module_type)) return;
    if (self != nullptr && (modules_.empty() || modules_.back() != self)) modules_.push_back(self);
    reading.stack.outermost_call = !is_call ? None : frame.marked() ? Marked : Unmarked;
    reading.entry = {.keeps_last_path = reading.entry.keeps_last_path};
  }

  void read_flags(ModelCall& call) const {
    const auto is_in_eval = [](PyObject* module) {
      return own_attribute(unwrapped(module), "training").is(Py_False);
    };
    size_t layer = modules_.size() - 1;
    while (layer > 0 && path_below(modules_.back(), modules_[layer - 1])) --layer;
    call.is_in_eval = is_in_eval(modules_.back());
    call.layer_is_in_eval = is_in_eval(modules_[layer]);
  }

  CodeInfo info_of(PyCodeObject* code) {
    auto& recent = recent_codes_[reinterpret_cast<uintptr_t>(code) / 16 % recent_codes_.size()];
    return recent.first == code ? recent.second : look_up(code, recent);
  }

  [[gnu::noinline]] CodeInfo look_up(PyCodeObject* code,
                                     std::pair<PyCodeObject*, CodeInfo>& recent) {
    code_sweeper_.make_room(codes_, is_out_of_date, kMaxCodes);
    KnownCode& known = codes_[code];
    if (!known.is_current() &&
        !with_interpreter([&] { known = {watch_code(code), classify(code)}; }))
      return {};
    recent = {code, known.info};
    return recent.second;
  }

  [[gnu::noinline]] const Site& site_of(const SiteKey& key) {
    site_sweeper_.make_room(sites_, is_out_of_date, kMaxSites);
    KnownSite& known = sites_[key];
    if (known.is_current()) return *known.site;
    with_interpreter([&] {
      const SourceLine source = source_of(key.source);
      const SourceLine caller = source_of(key.caller);
      known = {&Site::from_program({key.module, source.file, source.line, caller.file, caller.line,
                                    source.text, caller.text}),
               {watch_code(key.source.code), watch_code(key.caller.code)}};
    });
    return known.is_current() ? *known.site : kUnknownSite;
  }

  static PyWeakRef watch_code(PyCodeObject* code) {
    return code != nullptr ? watch(reinterpret_cast<PyObject*>(code)) : PyWeakRef{};
  }

  uint64_t deaths_ = 0;
  std::array<std::pair<PyCodeObject*, CodeInfo>, 1024> recent_codes_{};
  std::array<std::pair<uint64_t, const Site*>, 2048> recent_sites_{};
  std::unordered_map<PyCodeObject*, KnownCode> codes_;
  std::unordered_map<SiteKey, KnownSite, SiteKeyHash> sites_;
  std::unordered_map<uint64_t, ModelCall> model_calls_;
  Sweeper code_sweeper_;
  Sweeper site_sweeper_;
  std::vector<PyObject*> modules_;
  ModulePaths paths_;
};

}  // namespace

PythonStack read_stack(bool in_backward) {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr || torch_objects == nullptr) return {};
  if (!interpreter_is_usable()) return {.exists = true};
  // A thread that Python has never seen must not wait for the interpreter.
  if (PyGILState_GetThisThreadState() == nullptr) return {};
  return thread->part<StackReader>().read(in_backward);
}

ModelCall model_call(uint64_t occasion) {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr || torch_objects == nullptr || !interpreter_is_usable() ||
      PyGILState_GetThisThreadState() == nullptr)
    return {};
  return thread->part<StackReader>().model_call(occasion);
}

const Site& backward_caller() {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr || torch_objects == nullptr || PyGILState_GetThisThreadState() == nullptr)
    return kUnknownSite;
  std::set<const Site*> callers;
  with_interpreter([&] {
    const nb::object frames = nb::handle(PySys_GetObject("_current_frames"))();
    for (const auto& [id, frame] : as_dict(frames)) {
      const PythonStack stack = thread->part<StackReader>().read(nb::borrow(frame));
      if (stack.in_backward) callers.insert(stack.site);
    }
  });
  return callers.size() == 1 ? **callers.begin() : kUnknownSite;
}

bool receives_batch() {
  ThreadState* thread = ThreadState::current();
  return thread != nullptr && torch_objects != nullptr &&
         thread->part<StackReader>().receives_batch();
}

PythonStack read_traceback(PyObject* traceback) {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr || torch_objects == nullptr || !PyTraceBack_Check(traceback)) return {};
  return thread->part<StackReader>().read(reinterpret_cast<PyTracebackObject*>(traceback));
}

const Site& continued_by(const Site& site, const QuotedFrames& frames) {
  Site inner = site;
  if (torch_objects == nullptr) return Site::from_program(inner);
  for (const auto& [name, line] : frames) {
    const CodeInfo::Owner owner = owner_of(name);
    if (owner == CodeInfo::Owner::Hidden || access(name.c_str(), F_OK) != 0) continue;
    const Symbol file = Symbol::from_program(Symbol::Kind::File, name);
    std::tie(inner.file, inner.line, inner.text) = std::tuple(file, line, Symbol());
    if (owner == CodeInfo::Owner::User)
      std::tie(inner.caller_file, inner.caller_line, inner.caller_text) =
          std::tuple(file, line, Symbol());
  }
  return Site::from_program(inner);
}

int owner_rank_of(const std::string& file) {
  return torch_objects != nullptr ? static_cast<int>(owner_of(file)) : 0;
}

void mark_module_call() {
  with_interpreter([] {
    nb::object outermost;
    for_each_frame_object([&](PyFrameObject* frame) {
      const auto code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
      if (code.is(torch_objects.load()->module_call_code)) {
        outermost = nb::borrow(reinterpret_cast<PyObject*>(frame));
      }
      return true;
    });
    if (outermost) outermost.attr(kMarkAttribute) = false;
  });
}

}  // namespace simple_trace::python
