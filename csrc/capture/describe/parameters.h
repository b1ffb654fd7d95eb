#pragma once

#include <array>
#include <optional>
#include <span>

#include "capture/describe/describer.h"
#include "capture/storages/weak_storage.h"
#include "session/hooks.h"

// Knows which memory holds a parameter, its gradient or its optimizer state. Going by the memory
// makes a name hold for views and `.data` too. No tensor is kept alive.
namespace simple_trace::capture {

// See DispatchHooks.
void name_parameter(void* tensor, Symbol name);
void note_buffer(void* tensor);
void describe_parameter(void* tensor, TensorInfo& out);

// One thread's view of the names. It takes a lock only for memory whose name may have changed.
class ParameterNames final : public ThreadState::Part {
 public:
  static constexpr auto kSlot = ThreadState::kParameters;

  // Call it before a call's arguments are named.
  [[gnu::always_inline]] void begin_call(const RunningCall& running) {
    credit_ = std::min(credit_ + 1, kMostCredit);
    if (running.parent != nullptr) return;
    if (looks_left_ > 0 && running.call.where.phase == Phase::Optimizer) follow_new_state(running);
    if (last_gradient_ && last_gradient_->expired()) release_gradients();
  }
  void name_arguments(RunningCall& running, std::span<const DescribedTensor> tensors);
  // Give the results their statistics first.
  void name_results(RunningCall& running, std::span<const DescribedTensor> tensors);
  void name_gradient_of(const at::Tensor& parameter);
  // Call it when an optimizer's step begins.
  void name_state_of(const SteppingOptimizer& optimizer);

  struct Name {
    Symbol parameter;  // empty for a parameter that belongs to no module
    Symbol role;
    bool is_buffer = false;

    bool operator==(const Name&) const = default;
  };
  // Null if the tensor has no entry. It is valid until the next call.
  const Name* find(const at::Tensor& tensor);
  // The same, but it asks Python about an nn.Parameter that has no entry.
  const Name* find_or_search(const at::Tensor& tensor);

 private:
  struct Cached {
    const c10::StorageImpl* storage = nullptr;
    int64_t begin = 0;
    int64_t end = -1;  // of the entry that begins at or before `begin`; negative if there is none
    uint32_t stamp = 0;
    Name name;
  };

  const Name* find_cached(const at::Tensor& tensor);
  void fill(Cached& cached);
  const Name* search(const at::Tensor& tensor);
  // Returns false if it is too early to tell, or if searches have cost too much lately.
  bool search_everywhere();
  void name_state(const SteppingOptimizer& optimizer);
  void follow_new_state(const RunningCall& running);
  void release_gradients();

  static constexpr int64_t kMostCredit = 200'000;

  std::array<Cached, 1024> cache_{};
  // Limits the rate of searches, which would take quadratic time in a program that keeps making
  // parameters. Each op adds one, and a search takes one for each module and parameter.
  int64_t credit_ = kMostCredit;
  PyWeakRef last_optimizer_;
  // When it is freed, the others usually are too. WeakStorage says why that matters.
  std::optional<WeakStorage> last_gradient_;
  size_t gradients_ = 0;  // that were named since the last release
  int looks_left_ = 0;    // at the state that an optimizer creates during this step
  bool may_have_new_state_ = false;
};

// To a TensorInfo or an Operand.
void copy_name(const ParameterNames::Name* name, auto& to) {
  if (name != nullptr) std::tie(to.parameter, to.role) = std::tie(name->parameter, name->role);
}

}  // namespace simple_trace::capture
