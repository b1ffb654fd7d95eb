#include "dispatch/outside_calls.h"

#include <stdexcept>

#include "dispatch/calls.h"

namespace simple_trace::dispatch {
namespace {

struct ToIValue {
  c10::IValue operator()(std::monostate /*none*/) const { return {}; }
  c10::IValue operator()(int64_t number) const { return number; }
  c10::IValue operator()(double number) const { return number; }
  c10::IValue operator()(void* impl) const {
    using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
    return at::Tensor(Pointer::reclaim_copy(static_cast<c10::TensorImpl*>(impl)));
  }
};

c10::SmallVector<c10::IValue, 16> boxed(std::span<const OutsideValue> values) {
  c10::SmallVector<c10::IValue, 16> stack;
  for (const OutsideValue& value : values) stack.push_back(std::visit(ToIValue{}, value));
  return stack;
}

}  // namespace

void* enter_outside(const OutsideOp& op, std::span<const OutsideValue> arguments) {
  return traces_this_thread() ? enter(op, boxed(arguments)) : nullptr;
}

void leave_outside(void* frame, std::span<const OutsideValue> results) {
  leave_after_waiting(*static_cast<Frame*>(frame), boxed(results));
}

void leave_outside_raising(void* frame, std::string_view message) {
  leave_raising(*static_cast<Frame*>(frame),
                std::make_exception_ptr(std::runtime_error(std::string(message))));
}

}  // namespace simple_trace::dispatch
