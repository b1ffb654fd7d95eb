#pragma once

#include <algorithm>
#include <deque>

#include "capture/collectors/training/exact_update.h"
#include "capture/describe/running_call.h"
#include "capture/describe/tensor_memory.h"
#include "capture/storages/storage_map.h"

namespace simple_trace::capture {

// Measures what rounding takes from the updates that a thread makes to a 16-bit tensor in place.
class InPlaceUpdateSampler {
 public:
  // Sets `running.is_sampled` if end() must follow.
  void begin(RunningCall& running, c10::ArrayRef<c10::IValue> arguments) {
    running.is_sampled = false;
    if (!is_update(running)) [[likely]]
      return;
    running_.clear();
    const Values& described = running.call.arguments;
    const bool is_list = described[0].kind == Value::Kind::List;
    TensorReader reader(running.sink->session().needs);
    for (int64_t item = 0; item < (is_list ? described[0].integer : 1); ++item) {
      const Value& value = described[is_list ? item + 1 : 0];
      const TensorInfo& info = value.tensor;
      // Gradients and an optimizer's moments decay too slowly for 16 bits in any such training.
      if (value.kind == Value::Kind::Tensor && info.role.empty())
        add_update(running, arguments, item, info, reader);
    }
    reader.send();
    running.is_sampled = !running_.empty();
  }

  void end(const RunningCall& running) {
    TensorReader reader(running.sink->session().needs);
    for (Update& update : running_)
      update.after =
          Sample(item_in(*running.written.front().second, update.item).toTensor(), reader);
    reader.send();
    std::ranges::move(running_, std::back_inserter(unsettled_));
    running_.clear();
    settle_ready(unsettled_, [&](Update& update) { settle(update, *running.sink); });
  }

 private:
  static constexpr size_t kMostTargets = 4096;
  static constexpr int kMostOpsInCycle = 5;

  static bool is_update(const RunningCall& running) {
    const Call& call = running.call;
    const Phase phase = call.where.phase;
    return running.written.size() == 1 && running.written.front().first == 0 &&
           call.op->is(Op::kTorchKernel) && !running.inside_kernel && can_be_repeated(*call.op) &&
           (phase == Phase::Forward || phase == Phase::Optimizer);
  }

  // A tensor that has been updated.
  struct Target {
    int64_t first_step = 0;
    int ops_without_cycle = 0;
    bool recurs = false;  // a temporary never does, and so is never sampled
    UpdateWindow window{};
  };
  struct Update {
    std::shared_ptr<Target> target;
    TrainingEvent event;
    bool begins_cycle;
    size_t item;  // of a foreach op
    c10::ScalarType dtype;
    ExactUpdate before;
    Sample after{};
  };

  void add_update(const RunningCall& running, c10::ArrayRef<c10::IValue> arguments, size_t item,
                  const TensorInfo& info, TensorReader& reader) {
    const at::Tensor& tensor = item_in(arguments[0], item).toTensor();
    if (!has_16_bits(tensor) || !Sample::is_possible(tensor)) return;
    const Call& call = running.call;
    if (targets_.keep_within(kMostTargets))
      skip_in_process("update_lost", table_was_emptied(kMostTargets, "updated 16-bit tensors"));
    std::shared_ptr<Target>& target =
        *targets_.find_or_add(tensor.unsafeGetTensorImpl()->unsafe_storage(), info.offset).first;
    if (!target) {
      target = std::make_shared<Target>(Target{call.where.step});
      target->window.begin_cycles_at(call);
      return;
    }
    const bool begins_cycle = target->window.begins_cycle(call);
    target->recurs |= begins_cycle;
    if (!target->recurs) {
      // The first op may have belonged to its initialisation.
      if (++target->ops_without_cycle % kMostOpsInCycle == 0 ||
          target->first_step + 1 < call.where.step) {
        target->window.begin_cycles_at(call);
        target->first_step = call.where.step;
      }
      return;
    }
    running_.push_back({target,
                        {.kind = TrainingEvent::Kind::Rounded,
                         .at = call.head(),
                         .name = info.parameter,
                         .tensor = {info.storage, info.offset, tensor.numel()}},
                        begins_cycle,
                        item,
                        tensor.scalar_type(),
                        ExactUpdate(*call.op, arguments, item, tensor, reader)});
  }

  static void settle(Update& update, ThreadSink& sink) {
    UpdateWindow& window = update.target->window;
    const std::vector<double>& before = update.before.operand(0);
    const std::vector<double>& after = update.after.values();
    const std::vector<double> exact = update.before.result(before.size());
    const bool is_whole = !exact.empty() && after.size() == before.size();
    if (!is_whole || window.elements() != before.size()) window.clear();
    if (!is_whole || (window.cycles == 0 && !update.begins_cycle)) return;
    if (update.begins_cycle && window.cycles++ == TrainingEvent::kUpdatesInWindow) {
      window.report(update.event, before, update.dtype);
      sink.note_training_event(update.event);
    }
    window.add(before, after, exact);
  }

  StorageMap<std::shared_ptr<Target>> targets_;
  std::deque<Update> running_;
  std::deque<Update> unsettled_;
};

}  // namespace simple_trace::capture
