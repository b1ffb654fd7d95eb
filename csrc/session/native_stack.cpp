#include "session/native_stack.h"

#include <unwind.h>

#include <exception>
#include <unordered_map>

#include "base/native_code.h"
#include "session/hooks.h"

namespace simple_trace {
namespace {

class NativeStackReader final : public ThreadState::Part {
 public:
  static constexpr auto kSlot = ThreadState::kNativeStack;

  NativeStack read(bool seeks_optimizer) {
    stack_ = {};
    seeks_optimizer_ = seeks_optimizer;
    _Unwind_Backtrace(visit, this);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
    return stack_;
  }

 private:
  struct Known {
    const NativeCode* code = nullptr;
    const Site* site = &kUnknownSite;
  };

  static _Unwind_Reason_Code visit(_Unwind_Context* frame, void* data) {
    auto& reader = *static_cast<NativeStackReader*>(data);
    try {
      // The return address may already belong to the next line.
      return reader.add(_Unwind_GetIP(frame) - 1) ? _URC_NO_REASON : _URC_END_OF_STACK;
    } catch (const std::exception&) {
      reader.failure_ = std::current_exception();
      return _URC_END_OF_STACK;
    }
  }

  // Returns whether to go on to the caller.
  bool add(uintptr_t address) {
    Known& known = known_[address];
    if (known.code == nullptr) [[unlikely]] {
      const NativeCode& code = native_code_at(address, /*reads_torch=*/python_hooks == nullptr);
      Site site{.module = {}, .file = code.file, .line = code.line, .caller_file = {}};
      if (!code.is_in_package)
        std::tie(site.caller_file, site.caller_line) = std::tie(code.file, code.line);
      if (!code.file.empty()) known.site = &Site::from_program(site);
      known.code = &code;
    }
    if (stack_.site->id == 0) stack_.site = known.site;
    if (known.code->is_optimizer_step) stack_.in_step = address;
    return !known.code->is_boundary &&
           (stack_.site->id == 0 || (seeks_optimizer_ && stack_.in_step == 0));
  }

  std::unordered_map<uintptr_t, Known> known_;
  NativeStack stack_;
  bool seeks_optimizer_ = false;
  std::exception_ptr failure_;
};

}  // namespace

NativeStack read_native_stack(ThreadState& thread, bool seeks_optimizer) {
  return thread.part<NativeStackReader>().read(seeks_optimizer);
}

}  // namespace simple_trace
