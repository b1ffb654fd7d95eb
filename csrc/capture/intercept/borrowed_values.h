#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <array>
#include <optional>

#include "session/thread_state.h"

namespace simple_trace::capture {

// Lists of integers that one thread fills again for each op.
class SpareLists final : public ThreadState::Part {
 public:
  static constexpr auto kSlot = ThreadState::kSpareLists;

  [[gnu::noinline]] c10::IValue holding(c10::SymIntArrayRef numbers) {
    c10::List<int64_t>& list = lists_[next_++ % lists_.size()];
    if (list.use_count() > 1) list = c10::List<int64_t>();  // a dump may have kept it
    list.clear();
    for (const c10::SymInt& number : numbers) {
      if (number.is_heap_allocated()) [[unlikely]]
        return numbers;
      list.push_back(number.as_int_unchecked());
    }
    return list;
  }

 private:
  std::array<c10::List<int64_t>, 2> lists_;
  size_t next_ = 0;
};

// An op's arguments or its result, as boxing would give them. It allocates nothing, and takes no
// reference to a tensor, since that can take Python's lock.
template <size_t Count>
class BorrowedValues {
 public:
  template <class... Given>
  explicit BorrowedValues(ThreadState& thread, const Given&... given) : BorrowedValues() {
    c10::IValue* place = values_.data();
    (new (place++) c10::IValue(borrow(thread, given)), ...);
  }
  ~BorrowedValues() {
    for (c10::IValue& value : values_) {
      if (value.isTensor()) value.toTensor().unsafeReleaseTensorImpl();
    }
  }
  BorrowedValues(const BorrowedValues&) = delete;
  BorrowedValues& operator=(const BorrowedValues&) = delete;

  [[nodiscard]] c10::ArrayRef<c10::IValue> view() const { return values_; }

 private:
  // Delegating to this makes the destructor release the tensors, should a later `borrow` throw.
  BorrowedValues() = default;

  static c10::IValue borrow(ThreadState& /*thread*/, const at::Tensor& tensor) {
    return c10::MaybeOwnedTraits<at::Tensor>::createBorrow(tensor);
  }
  static c10::IValue borrow(ThreadState& thread, c10::SymIntArrayRef numbers) {
    return thread.part<SpareLists>().holding(numbers);
  }
  static c10::IValue borrow(ThreadState& thread, c10::IntArrayRef numbers) {
    return borrow(thread, c10::fromIntArrayRefUnchecked(numbers));
  }
  template <class Plain>
  static c10::IValue borrow(ThreadState& /*thread*/, const Plain& plain) {
    static_assert(!std::is_same_v<Plain, std::optional<at::Tensor>>, "it would not be released");
    return plain;
  }

  std::array<c10::IValue, Count> values_;
};

template <class... Given>
BorrowedValues(ThreadState&, const Given&...) -> BorrowedValues<sizeof...(Given)>;

}  // namespace simple_trace::capture
