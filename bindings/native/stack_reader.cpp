#include "stack_reader.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <vector>

#include "frames.h"
#include "module_paths.h"
#include "torch_landmarks.h"
#include "trace/per_thread.h"
#include "watch.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

// Each is kept alive, and a program may make new code without end.
constexpr size_t kMaxCodes = 100'000;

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
  return {Symbol(file_system_bytes(at.code->co_filename)),
          std::max(0, PyCode_Addr2Line(at.code, at.offset))};
}

// One thread's memory, which spares it the interpreter lock wherever it has been before.
class StackReader {
 public:
  PythonStack read(bool in_backward) {
    PythonStack stack;
    SiteKey key;
    modules_.clear();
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
    if (!codes_.contains(code)) {
      const auto learn = [&] {
        codes_[code] = classify(code);
        Py_INCREF(code);  // for good, so that its address means no other
      };
      if (codes_.size() == kMaxCodes || !with_interpreter(learn)) return {};
    }
    recent = {code, codes_[code]};
    return recent.second;
  }

  const Site& site_of(const SiteKey& key) {
    const Site*& site = sites_[key];
    if (site != nullptr) return *site;
    with_interpreter([&] {
      const auto [file, line] = source_of(key.source);
      const auto [caller_file, caller_line] = source_of(key.caller);
      site = &Site::intern({key.module, file, line, caller_file, caller_line});
    });
    return site != nullptr ? *site : kUnknownSite;
  }

  std::array<std::pair<PyCodeObject*, CodeInfo>, 1024> recent_codes_{};
  std::unordered_map<PyCodeObject*, CodeInfo> codes_;
  std::unordered_map<SiteKey, const Site*, SiteKeyHash> sites_;
  std::vector<PyObject*> modules_;
  ModulePaths paths_;
};

}  // namespace

PythonStack read_stack(bool in_backward) {
  auto* reader = per_thread<StackReader>();
  // A thread that Python has never seen must not wait for the interpreter.
  const bool readable = reader != nullptr && landmarks != nullptr && interpreter_is_usable() &&
                        PyGILState_GetThisThreadState() != nullptr;
  return readable ? reader->read(in_backward) : PythonStack{};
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
