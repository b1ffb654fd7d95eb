#include "capture/collectors/dumps/snapshot_store.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>

#include "capture/collectors/dumps/held_calls.h"
#include "capture/collectors/dumps/open_call.h"
#include "capture/collectors/dumps/snapshot_cache.h"
#include "capture/collectors/stats/accelerator.h"
#include "capture/locate/nodes.h"
#include "capture/storages/weak_storage.h"

namespace simple_trace::capture {
namespace {

struct ThreadSnapshots final : ThreadState::Part {
  static constexpr auto kSlot = ThreadState::kSnapshots;

  std::deque<OpenCall> stack;  // reused
  size_t depth = 0;
  // What this thread has last told a session's store.
  uint64_t session = 0;
  int64_t step = 0;
  uint64_t module_call = 0;
  bool is_recomputing = false;

  uint64_t next_node = 0;  // autograd's sequence number when the last op ended
  // A reentrant checkpoint makes its nodes anew, and they belong to the module call of its own.
  struct {
    uint64_t first_node = 0;
    uint64_t end_node = 0;
    std::weak_ptr<const TensorSnapshot> module_inputs;
  } recomputed;

  [[nodiscard]] bool is_up_to_date(const RunningCall& running, uint64_t its_module_call) const {
    const Where& where = running.call.where;
    return module_call == its_module_call && step == where.step &&
           session == running.sink->session().id &&
           is_recomputing == (where.phase == Phase::Recompute);
  }
  [[nodiscard]] uint64_t first_new_node() const {
    const uint64_t now = at::sequence_number::peek();
    return now - next_node <= kMaxNodesBetweenOps ? next_node : now;
  }
};

// Null unless the call is the innermost that is running on this thread.
OpenCall* open_call_for(const Call& call) {
  ThreadState* thread = ThreadState::current();
  if (thread == nullptr) return nullptr;
  auto& own = thread->part<ThreadSnapshots>();
  OpenCall* top = own.depth > 0 ? &own.stack[own.depth - 1] : nullptr;
  return top != nullptr && CallId::of(top->running().call) == CallId::of(call) ? top : nullptr;
}

bool may_be_at_fault(const Call& call) {
  const auto may_not_be_finite = [](const Value& value) {
    const TensorInfo& tensor = value.tensor;
    return value.kind == Value::Kind::Tensor &&
           (tensor.late || (tensor.stats.summary && !tensor.stats.summary->all_finite()));
  };
  if (call.raised) return true;
  if (call.op->is(Op::kView | Op::kDelegates | Op::kAllocation) &&
      !call.op->is(Op::kBringsData | Op::kExamines))
    return false;
  return std::ranges::any_of(call.results, may_not_be_finite) ||
         std::ranges::any_of(call.arguments, may_not_be_finite);
}

class SnapshotStore final : public DumpStore {
 public:
  void take_forecast(const Call& call, const std::function<Forecast()>& foresee) override {
    if (OpenCall* open = open_call_for(call); open != nullptr && open->wants_forecast())
      open->forecast = foresee();
  }

  DumpHandle keep(const Call& call, const Reason& reason) override {
    const std::lock_guard lock(mutex_);
    std::optional<CallSnapshot> call_snapshot;
    if (const CallSnapshot* held = held_.find(call)) {
      call_snapshot = *held;
      // A copy on another stream could come after the memory has been used again.
      if (call_snapshot->stream &&
          current_stream(call_snapshot->stream->device()) != call_snapshot->stream)
        call_snapshot->target = CopyTo::Host;
    } else if (const OpenCall* open = open_call_for(call);
               open != nullptr && !open->running().inside_kernel) {
      call_snapshot = call_snapshot_of(*open, /*has_run=*/true);
    } else if (reason.kind == Reason::Kind::Failure && call.depth > 0) {
      return {};
    }
    return {call.op, CallId::of(call),
            call_snapshot ? cache_.add(call, reason, *std::move(call_snapshot)) : nullptr};
  }

  void hold(const Call& call) override {
    const OpenCall* open = open_call_for(call);
    if (open == nullptr || open->running().inside_kernel || !may_be_at_fault(call) ||
        !open->may_leave_memory_on_device())
      return;
    const std::lock_guard lock(mutex_);
    held_.add(call, call_snapshot_of(*open, /*has_run=*/true));
    has_held_ = true;
  }

  void release(const Call& call) override {
    const std::lock_guard lock(mutex_);
    held_.release(call);
  }

  DumpFiles borrow(const Call& call) override {
    const std::lock_guard lock(mutex_);
    return call_snapshot_of(*open_call_for(call), /*has_run=*/false).to_dump_files();
  }

  void tidy() override {
    if (!has_held_.load(std::memory_order_relaxed)) [[likely]]
      return;
    std::vector<c10::Storage> released;
    const std::lock_guard lock(mutex_);
    released.swap(held_.released);
    has_held_ = !held_.empty();
  }

  // For a call that finds its thread's state out of date.
  void catch_up_with(ThreadSnapshots& own, const OpenCall& open, uint64_t module_call) {
    const Call& call = open.running().call;
    ThreadSink& sink = *open.running().sink;
    const bool is_new_session = std::exchange(own.session, sink.session().id) != sink.session().id;
    own.step = call.where.step;
    // The count goes back to 0 in the middle of the first training step.
    const bool is_new_step = step_.exchange(own.step) < own.step;
    const bool is_new_call =
        std::exchange(own.module_call, module_call) != module_call || is_new_session;
    if (is_new_step && has_held_) sink.catch_up();
    TensorSnapshot inputs =
        is_new_call && module_call != 0 ? borrow_module_inputs() : TensorSnapshot();
    const std::lock_guard lock(mutex_);
    const uint64_t thread = at::RecordFunction::currentThreadId();
    const uint64_t node = own.first_new_node();
    if (is_new_call) cache_.module_calls.close(thread, node);
    if (is_new_step) cache_.begin_step(own.step);
    if (!inputs.root.items.empty())
      cache_.add({thread, module_call, own.step, node}, std::move(inputs),
                 open.may_leave_memory_on_device());
    const bool is_recomputing = call.where.phase == Phase::Recompute;
    if (std::exchange(own.is_recomputing, is_recomputing) == is_recomputing) return;
    if (is_recomputing) {
      own.recomputed = {node, UINT64_MAX, module_inputs_for(own)};
    } else {
      own.recomputed.end_node = node;
    }
  }

  // Makes sure that the op overwrites nothing that is held, and that the budget holds.
  void prepare_for(const OpenCall& open) {
    if (!has_held_.load(std::memory_order_relaxed) || open.running().inside_kernel) [[likely]]
      return;
    if (must_catch_up(open)) open.running().sink->catch_up();
    tidy();
  }

 private:
  bool must_catch_up(const OpenCall& open) {
    const RunningCall& running = open.running();
    // Waiting inside a compiled graph would mean waiting for nearly every kernel.
    const bool gives_up = open.is_compiled();
    const std::lock_guard lock(mutex_);
    bool must = held_.is_over_budget() || (running.call.op->is(Op::kReplay) && !held_.empty());
    for (const auto& [position, value] : running.written) {
      for_each_tensor(*value, [&](const at::Tensor& tensor) {
        const c10::StorageImpl* storage = storage_impl_of(tensor);
        if (gives_up) held_.give_up(storage);
        must |= held_.holds(storage);
      });
    }
    return must;
  }

  // These two are for the calling thread's running op. Hold mutex_.
  [[nodiscard]] std::shared_ptr<const TensorSnapshot> module_inputs_for(
      const ThreadSnapshots& own) const {
    const uint64_t thread = at::RecordFunction::currentThreadId();
    const auto node = torch::autograd::get_current_node();
    if (!node) return cache_.module_calls.running(thread, own.module_call);
    const uint64_t number = node->sequence_nr();
    const bool was_recomputed = node->thread_id() == thread &&
                                number >= own.recomputed.first_node &&
                                number < own.recomputed.end_node;
    return was_recomputed ? own.recomputed.module_inputs.lock()
                          : cache_.module_calls.maker_of(node->thread_id(), number);
  }

  [[nodiscard]] CallSnapshot call_snapshot_of(const OpenCall& open, bool has_run) const {
    const RunningCall& running = open.running();
    CallSnapshot call_snapshot{
        .arguments = open.arguments(has_run),
        .op_context = open.op_context(),
        .is_in_module = !running.call.where.site->module.empty(),
        .module_inputs = module_inputs_for(running.thread->part<ThreadSnapshots>())};
    if (running.accelerator && runs_eagerly(*running.accelerator))
      call_snapshot.stream = current_stream(*running.accelerator);
    if (!open.may_leave_memory_on_device()) call_snapshot.target = CopyTo::Host;
    return call_snapshot;
  }

  std::mutex mutex_;
  SnapshotCache cache_;
  HeldCalls held_;
  std::atomic<int64_t> step_{0};
  std::atomic<bool> has_held_{false};  // or has released something that is not yet freed
};

}  // namespace

std::unique_ptr<DumpStore> make_dump_store() {
  return std::make_unique<SnapshotStore>();
}

void begin_snapshot(RunningCall& running, c10::ArrayRef<c10::IValue> arguments,
                    std::span<const DescribedTensor> tensors, uint64_t module_call) {
  auto& store = static_cast<SnapshotStore&>(*running.sink->dump_store());
  auto& own = running.thread->part<ThreadSnapshots>();
  if (own.depth == own.stack.size()) own.stack.emplace_back();
  OpenCall& open = own.stack[own.depth++];
  running.has_snapshot = true;
  open.begin(running, arguments, tensors);
  if (!own.is_up_to_date(running, module_call)) [[unlikely]]
    store.catch_up_with(own, open, module_call);
  store.prepare_for(open);
}

void snapshot_before_op(RunningCall& running) {
  auto& own = running.thread->part<ThreadSnapshots>();
  own.stack[own.depth - 1].copy_targets();
}

void end_snapshot(RunningCall& running) {
  auto& own = running.thread->part<ThreadSnapshots>();
  own.stack[--own.depth].end();
  own.next_node = at::sequence_number::peek();
  running.has_snapshot = false;
}

}  // namespace simple_trace::capture
