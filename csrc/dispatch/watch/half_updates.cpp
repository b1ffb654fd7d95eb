#include "dispatch/watch/half_updates.h"

#include <algorithm>

#include "dispatch/describe/describer.h"

namespace simple_trace::dispatch {
namespace {

constexpr size_t kMostTargets = 4096;
constexpr int kMostOpsInTurn = 5;
constexpr size_t kMostUnsettled = 16384;

bool is_update(const RunningCall& running) {
  const Call& call = running.call;
  const Phase phase = call.where.phase;
  return running.written.size() == 1 && running.written.front().first == 0 &&
         call.op->is(Op::kTorchKernel) && !running.inside_kernel &&
         call.op->has(Fact::AddsScaled, Fact::Addcmul, Fact::Addcdiv, Fact::Lerp, Fact::Mul) &&
         (phase == Phase::Forward || phase == Phase::Optimizer);
}

const c10::IValue& item_in(const c10::IValue& value, size_t item) {
  return value.isList() && item < value.toListRef().size() ? value.toListRef()[item] : value;
}

// Empty if its elements do not line up with the target's.
Sample sample_of_operand(const c10::IValue& value, const at::Tensor& target, TensorReader& reader) {
  if (value.isDouble()) return Sample(value.toDouble());
  if (value.isInt()) return Sample(static_cast<double>(value.toInt()));
  if (!value.isTensor() || !Sample::is_possible(value.toTensor())) return {};
  const at::Tensor& tensor = value.toTensor();
  const bool lines_up = tensor.sizes() == target.sizes() && tensor.strides() == target.strides();
  return lines_up || tensor.numel() == 1 ? Sample(tensor, reader) : Sample();
}

double exact_change(const Op& op, double old, double first, double second, double third) {
  if (op.has(Fact::Mul)) return old * (first - 1);
  if (op.has(Fact::Lerp)) return (first - old) * second;
  if (op.has(Fact::Addcmul)) return first * second * third;
  if (op.has(Fact::Addcdiv)) return first / second * third;
  return first * (op.has(Fact::Subtracts) ? -second : second);
}

}  // namespace

void HalfUpdates::begin(RunningCall& running, c10::ArrayRef<c10::IValue> arguments) {
  running.is_sampled = false;
  if (!is_update(running)) [[likely]]
    return;
  running_.clear();
  const Values& described = running.call.arguments;
  const bool is_list = described[0].kind == Value::Kind::List;
  TensorReader reader(running.lane->session().needs);
  for (int64_t item = 0; item < (is_list ? described[0].integer : 1); ++item) {
    const Value& value = described[is_list ? item + 1 : 0];
    const TensorInfo& info = value.tensor;
    const bool is_half =
        info.dtype == dtype_name(at::kHalf) || info.dtype == dtype_name(at::kBFloat16);
    // Gradients and an optimizer's moments decay too slowly for 16 bits in any such training.
    if (value.kind == Value::Kind::Tensor && is_half && info.role.empty())
      add_update(running, arguments, item, info, reader);
  }
  reader.send();
  running.is_sampled = !running_.empty();
}

void HalfUpdates::add_update(const RunningCall& running, c10::ArrayRef<c10::IValue> arguments,
                             size_t item, const TensorInfo& info, TensorReader& reader) {
  const at::Tensor& tensor = item_in(arguments[0], item).toTensor();
  if (!Sample::is_possible(tensor)) return;
  const Call& call = running.call;
  sweeper_.make_room(
      targets_, [](const auto& entry) { return entry.second->storage.expired(); }, kMostTargets);
  std::shared_ptr<Target>& target = targets_[{info.storage, info.offset}];
  if (!target) {
    const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
    target = std::make_shared<Target>(
        Target{storage.getWeakStorageImpl(), call.op, call.where.site, call.where.step});
    return;
  }
  const bool begins_turn = target->first_op == call.op && target->first_site == call.where.site;
  target->recurs |= begins_turn;
  if (!target->recurs) {
    // The first op may have belonged to its initialisation.
    if (++target->ops_in_vain % kMostOpsInTurn == 0 || target->first_step + 1 < call.where.step) {
      std::tie(target->first_op, target->first_site, target->first_step) =
          std::tuple(call.op, call.where.site, call.where.step);
    }
    return;
  }
  Update& update =
      running_.emplace_back(Update{target,
                                   {.kind = Sighting::Kind::Rounded,
                                    .at = call.head(),
                                    .name = info.parameter,
                                    .tensor = {info.storage, info.offset, tensor.numel()}},
                                   begins_turn,
                                   item,
                                   Sample(tensor, reader)});
  for (size_t i = 0; i < update.operands.size(); ++i) {
    update.operands[i] = i + 1 < arguments.size()
                             ? sample_of_operand(item_in(arguments[i + 1], item), tensor, reader)
                             : Sample(1);
  }
}

void HalfUpdates::end(const RunningCall& running) {
  TensorReader reader(running.lane->session().needs);
  for (Update& update : running_)
    update.after = Sample(item_in(running.written.front().second, update.item).toTensor(), reader);
  reader.send();
  std::ranges::move(running_, std::back_inserter(unsettled_));
  running_.clear();
  for (; !unsettled_.empty(); unsettled_.pop_front()) {
    Update& oldest = unsettled_.front();
    const bool is_ready = oldest.before.ready() && oldest.after.ready();
    if (!is_ready && unsettled_.size() <= kMostUnsettled) break;
    if (is_ready) settle(oldest, *running.lane);
  }
}

void HalfUpdates::settle(Update& update, Lane& lane) {
  Target& target = *update.target;
  const std::vector<double>& before = update.before.values();
  const std::vector<double>& after = update.after.values();
  const auto fits = [&](Sample& operand) {
    return operand.values().size() == 1 || operand.values().size() == before.size();
  };
  const bool is_whole = !before.empty() && after.size() == before.size() &&
                        std::ranges::all_of(update.operands, fits);
  if (is_whole && update.begins_turn && target.turns == Sighting::kUpdatesInWindow) {
    update.sighting.size = root_mean_square(before);
    update.sighting.moved = root_mean_square(target.moved);
    update.sighting.exact = root_mean_square(target.exact);
    lane.note_sighting(update.sighting);
    target.turns = 0;
  }
  if (!is_whole || target.moved.size() != before.size()) target.turns = 0;
  if (!is_whole || (target.turns == 0 && !update.begins_turn)) return;
  if (target.turns == 0) target.moved = target.exact = std::vector<double>(before.size());
  target.turns += update.begins_turn ? 1 : 0;
  for (size_t i = 0; i < before.size(); ++i) {
    const auto operand = [&](size_t n) {
      const std::vector<double>& values = update.operands[n].values();
      return values[std::min(i, values.size() - 1)];
    };
    target.moved[i] += after[i] - before[i];
    target.exact[i] +=
        exact_change(*update.sighting.at.op, before[i], operand(0), operand(1), operand(2));
  }
}

}  // namespace simple_trace::dispatch
