#include "stack_reader.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <unordered_map>
#include <vector>

#include "base/sweep.h"
#include "frames.h"
#include "module_paths.h"
#include "session/thread_state.h"
#include "torch_landmarks.h"
#include "watch.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

// A thread's caches start afresh at these sizes.
constexpr size_t kMaxCodes = 100'000;
constexpr size_t kMaxSites = 500'000;

struct CodeInfo {
  enum class Owner : uint8_t { Hidden, Package, User };
  enum class Role : uint8_t { None, ModuleCall, Forward, Checkpoint, RunBackward, Printing };

  Owner owner = Owner::Hidden;
  Role role = Role::None;
};

CodeInfo classify(PyCodeObject* code) {
  using Owner = CodeInfo::Owner;
  using Role = CodeInfo::Role;
  const TorchLandmarks& torch = *landmarks;
  const nb::handle object(reinterpret_cast<PyObject*>(code));
  const std::string file = file_system_bytes(code->co_filename);
  const auto has = [&](const std::string& part) { return file.find(part) != std::string::npos; };
  CodeInfo info;
  if (std::ranges::none_of(torch.hidden_files, has)) {
    if (has("/site-packages/") || has("/dist-packages/")) {
      info.owner = Owner::Package;
    } else if (!file.starts_with(torch.standard_library)) {
      info.owner = Owner::User;
    }
  }
  if (object.is(torch.module_call_code)) {
    info.role = Role::ModuleCall;
  } else if (object.is(torch.run_backward_code)) {
    info.role = Role::RunBackward;
  } else if (file == torch.checkpoint_file) {
    info.role = Role::Checkpoint;
  } else if (file == torch.printing_file) {
    info.role = Role::Printing;
  } else if (PyUnicode_CompareWithASCIIString(code->co_name, "forward") == 0) {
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
};

struct SiteKeyHash {
  size_t operator()(const SiteKey& key) const {
    const auto of = [](const Instruction& at) {
      return reinterpret_cast<uintptr_t>(at.code) + at.offset;
    };
    return (of(key.source) * 31 + of(key.caller)) * 31 + key.module.id();
  }
};

std::pair<Symbol, int> source_of(const Instruction& at) {
  if (at.code == nullptr) return {};
  const std::string name = file_system_bytes(at.code->co_filename);
  const auto known = Symbol::find(name);
  // Evaluated code has a quota of its own, so that it cannot crowd out real files.
  const Symbol file =
      known ? *known
            : Symbol::from_program(access(name.c_str(), F_OK) == 0 ? Symbol::Kind::File
                                                                   : Symbol::Kind::EvaluatedCode,
                                   name);
  return {file, std::max(0, PyCode_Addr2Line(at.code, at.offset))};
}

// Code is not kept alive, since a program may evaluate new code without end.
struct KnownCode {
  Watched code;
  CodeInfo info;

  [[nodiscard]] bool is_current() const { return code.alive(); }
};

struct KnownSite {
  const Site* site = nullptr;
  std::array<Watched, 2> codes{};

  [[nodiscard]] bool is_current() const {
    return site != nullptr && std::ranges::all_of(codes, [](const Watched& code) {
             return code == Watched{} || code.alive();
           });
  }
};

constexpr auto is_out_of_date = [](const auto& entry) { return !entry.second.is_current(); };

// It caches what it learns, so that a thread takes the interpreter lock only on a line that is new
// to it.
class StackReader final : public ThreadState::Part {
 public:
  static constexpr auto kSlot = ThreadState::kPythonStack;

  PythonStack read(bool in_backward) {
    PythonStack stack;
    SiteKey key;
    modules_.clear();
    // A new code object may have taken the address of one that died.
    if (const uint64_t deaths = deaths_so_far(); std::exchange(deaths_, deaths) != deaths)
      recent_codes_.fill({});
    for_each_frame([&](const Frame& frame) {
      const CodeInfo info = info_of(frame.code());
      if (info.owner != CodeInfo::Owner::Hidden && key.caller.code == nullptr) {
        const Instruction at{frame.code(), frame.offset()};
        if (key.source.code == nullptr) key.source = at;
        if (info.owner == CodeInfo::Owner::User) key.caller = at;
      }
      if (info.role == CodeInfo::Role::ModuleCall || info.role == CodeInfo::Role::Forward) {
        note_module(frame, info.role == CodeInfo::Role::ModuleCall, stack);
      }
      stack.in_checkpoint |= info.role == CodeInfo::Role::Checkpoint;
      stack.printing |= info.role == CodeInfo::Role::Printing;
      return !in_backward || info.role != CodeInfo::Role::RunBackward;
    });
    key.module = paths_.path_of(modules_, in_backward);
    stack.site = &site_of(key);
    return stack;
  }

 private:
  void note_module(const Frame& frame, bool is_call, PythonStack& stack) {
    using enum PythonStack::ModuleCall;
    PyObject* self = frame.first_argument();
    if (!is_call && !is_instance(self, landmarks.load()->module_type)) return;
    if (self != nullptr && (modules_.empty() || modules_.back() != self) &&
        Py_TYPE(self)->tp_name != landmarks.load()->wrapper_class)
      modules_.push_back(self);
    stack.outermost_call = !is_call ? None : frame.marked() ? Marked : Unmarked;
  }

  CodeInfo info_of(PyCodeObject* code) {
    auto& recent = recent_codes_[reinterpret_cast<uintptr_t>(code) / 16 % recent_codes_.size()];
    if (recent.first == code) [[likely]]
      return recent.second;
    code_sweeper_.make_room(codes_, is_out_of_date, kMaxCodes);
    KnownCode& known = codes_[code];
    if (!known.is_current() &&
        !with_interpreter([&] { known = {watch_code(code), classify(code)}; }))
      return {};
    recent = {code, known.info};
    return recent.second;
  }

  const Site& site_of(const SiteKey& key) {
    site_sweeper_.make_room(sites_, is_out_of_date, kMaxSites);
    KnownSite& known = sites_[key];
    if (known.is_current()) return *known.site;
    with_interpreter([&] {
      const auto [file, line] = source_of(key.source);
      const auto [caller_file, caller_line] = source_of(key.caller);
      known = {&Site::from_program({key.module, file, line, caller_file, caller_line}),
               {watch_code(key.source.code), watch_code(key.caller.code)}};
    });
    return known.is_current() ? *known.site : kUnknownSite;
  }

  static Watched watch_code(PyCodeObject* code) {
    return code != nullptr ? watch(reinterpret_cast<PyObject*>(code)) : Watched{};
  }

  uint64_t deaths_ = 0;
  std::array<std::pair<PyCodeObject*, CodeInfo>, 1024> recent_codes_{};
  std::unordered_map<PyCodeObject*, KnownCode> codes_;
  std::unordered_map<SiteKey, KnownSite, SiteKeyHash> sites_;
  Sweeper code_sweeper_;
  Sweeper site_sweeper_;
  std::vector<PyObject*> modules_;
  ModulePaths paths_;
};

}  // namespace

PythonStack read_stack(bool in_backward) {
  ThreadState* thread = ThreadState::current();
  // A thread that Python has never seen must not wait for the interpreter.
  const bool readable = thread != nullptr && landmarks != nullptr && interpreter_is_usable() &&
                        PyGILState_GetThisThreadState() != nullptr;
  return readable ? thread->part<StackReader>().read(in_backward) : PythonStack{};
}

void mark_module_call() {
  with_interpreter([] {
    nb::object outermost;
    for_each_frame_object([&](PyFrameObject* frame) {
      const auto code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
      if (code.is(landmarks.load()->module_call_code)) {
        outermost = nb::borrow(reinterpret_cast<PyObject*>(frame));
      }
      return true;
    });
    if (outermost) outermost.attr(kMarkAttribute) = false;
  });
}

Watched stepping_optimizer() {
  PyObject* optimizer = nullptr;
  if (landmarks == nullptr) return {};
  // torch wraps step() in a function that takes only *args.
  for_each_frame([&](const Frame& frame) {
    PyObject* first = frame.first_argument();
    if (first != nullptr && PyTuple_Check(first) && PyTuple_GET_SIZE(first) > 0) {
      first = PyTuple_GET_ITEM(first, 0);
    }
    if (is_instance(first, landmarks.load()->optimizer_type)) optimizer = first;
    return optimizer == nullptr;
  });
  Watched watched;
  if (optimizer != nullptr) with_interpreter([&] { watched = watch(optimizer); });
  return watched;
}

}  // namespace simple_trace::python
