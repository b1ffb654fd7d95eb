#include "capture/collectors/training/out_of_place_update_sampler.h"

#include <algorithm>
#include <cmath>

#include "capture/describe/tensor_memory.h"

namespace simple_trace::capture {
namespace {

constexpr size_t kMostFollowed = 4096;

bool is_copy(const Op& op) {
  return op.has(Fact::Clones, Fact::CopiesInto, Fact::CopiesIfNeeded);
}

// Inside a model, sampling every sum and product would cost too much.
bool looks_like_average(const Op& op, c10::ArrayRef<c10::IValue> arguments) {
  if (!op.has(Fact::Mul)) return op.has(Fact::Lerp);
  const double decay = number_in(arguments[1]).value_or(0);
  return decay >= TrainingEvent::kSmallestDecay && decay < 1;
}

double relative_distance(const std::vector<double>& from, const std::vector<double>& to) {
  if (from.size() != to.size()) return HUGE_VAL;
  return root_mean_square_distance(from, to) / root_mean_square(from);
}

}  // namespace

OutOfPlaceUpdateSampler::Followed* OutOfPlaceUpdateSampler::find(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  Followed* found = followed_.find(storage.unsafeGetStorageImpl(), tensor.storage_offset());
  return found != nullptr && found->series ? found : nullptr;
}

void OutOfPlaceUpdateSampler::begin(const RunningCall& running,
                                    c10::ArrayRef<c10::IValue> arguments) {
  running_.reset();
  const Call& call = running.call;
  const Op& op = *call.op;
  const bool copies = is_copy(op);
  if (!(copies || can_be_repeated(op)) || arguments.size() < 2 || !arguments[0].isTensor() ||
      (call.where.phase != Phase::Forward && call.where.phase != Phase::Optimizer)) [[likely]] {
    return;
  }
  const size_t first = op.has(Fact::CopiesInto) ? 1 : 0;
  const bool is_in_place =
      !copies && !running.written.empty() && running.written.front().first == 0;
  const bool may_begin =
      !is_in_place && (call.where.site->module.empty() || looks_like_average(op, arguments));
  std::array<Operand, 2> operands;
  const at::Tensor* model = nullptr;
  int distance = TrainingEvent::kMostOpsFromHalf + 1;
  for (size_t i = 0; i < (copies || is_in_place ? 1 : operands.size()); ++i) {
    if (!arguments[first + i].isTensor()) continue;
    const at::Tensor& tensor = arguments[first + i].toTensor();
    if (!tensor.defined() || !is_plain(tensor)) continue;
    const TensorInfo& info = call.arguments[first + i].tensor;
    if (info.in_graph && c10::GradMode::is_enabled()) return;
    if (!info.role.empty()) continue;
    if (Followed* known = find(tensor)) {
      operands[i].series = known->series;
      distance = std::min(distance, known->distance + 1);
      if (is_in_place && distance > TrainingEvent::kMostOpsFromHalf) known->series = nullptr;
    }
    if (has_16_bits(tensor)) {
      operands[i].half = {
          info.parameter, {info.storage, info.offset, tensor.numel()}, tensor.scalar_type()};
      if (may_begin && (!copies || op.has(Fact::CopiesIfNeeded) || operands[i].series))
        distance = 0;
    }
    if (model == nullptr || tensor.numel() > model->numel()) model = &tensor;
  }
  if (distance > TrainingEvent::kMostOpsFromHalf || !Sample::is_possible(*model)) return;
  TensorReader reader(running.sink->session().needs);
  running_.emplace(
      Link{call.head(),
           copies ? ExactUpdate(*model, reader) : ExactUpdate(op, arguments, 0, *model, reader),
           std::move(operands), model->strides().vec(), distance});
  reader.send();
}

void OutOfPlaceUpdateSampler::end(const RunningCall& running, c10::ArrayRef<c10::IValue> results) {
  if (!running_) [[likely]]
    return;
  Link link = *std::exchange(running_, {});
  if (results.size() != 1 || !results[0].isTensor()) return;
  const at::Tensor& result = results[0].toTensor();
  if (running.copies_late || !Sample::is_possible(result) || result.strides() != link.strides)
    return;
  TensorReader reader(running.sink->session().needs);
  link.after = Sample(result, reader);
  reader.send();
  if (followed_.keep_within(kMostFollowed))
    skip_in_process("update_lost", table_was_emptied(kMostFollowed, "updated 16-bit tensors"));
  const c10::Storage& storage = result.unsafeGetTensorImpl()->unsafe_storage();
  *followed_.find_or_add(storage, result.storage_offset()).first = {link.series, link.distance};
  unsettled_.push_back(std::move(link));
  settle_ready(unsettled_, [&](Link& oldest) { settle(oldest, *running.sink); });
}

void OutOfPlaceUpdateSampler::settle(Link& link, ThreadSink& sink) {
  const std::vector<double>& after = link.after.values();
  const std::vector<double> exact = link.before.result(after.size());
  if (exact.empty()) return;
  const bool copies = is_copy(*link.at.op);
  const double first = relative_distance(link.before.operand(0), after);
  const double second = copies ? HUGE_VAL : relative_distance(link.before.operand(1), after);
  const size_t closest = second < first || std::isnan(first) ? 1 : 0;
  const Operand& old = link.operands[closest];
  const bool is_close = (closest == 0 ? first : second) <= TrainingEvent::kLargestUpdate;
  const bool is_next_cycle = old.series && old.series->window.begins_cycle(link.at) &&
                             link.before.operand(closest).size() == after.size();
  if (!is_close && !is_next_cycle) return;
  const std::vector<double>& before = link.before.operand(closest);

  Series& series = *link.series;
  if (old.series) series = *old.series;
  if (old.half) series.half = old.half;
  UpdateWindow& window = series.window;
  if (window.elements() != before.size() || ++series.ops_in_cycle > TrainingEvent::kMostOpsInUpdate)
    window.clear();
  if (window.cycles == 0) {
    if (copies) return;
    window.begin_cycles_at(link.at);
  }
  if (window.begins_cycle(link.at)) {
    series.ops_in_cycle = 0;
    if (window.cycles++ == TrainingEvent::kUpdatesInWindow) {
      const HalfTensor half = series.half.value_or(HalfTensor{});
      TrainingEvent event{.kind = TrainingEvent::Kind::Rounded,
                          .at = link.at,
                          .name = half.name,
                          .tensor = half.span};
      window.report(event, before, half.dtype);
      if (series.half) sink.note_training_event(event);
    }
  }
  window.add(before, after, exact);
}

}  // namespace simple_trace::capture
