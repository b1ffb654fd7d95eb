#include "capture/collectors/training/training_watch.h"

#include <algorithm>
#include <atomic>

#include "base/mix.h"
#include "capture/describe/parameters.h"
#include "capture/describe/tensor_memory.h"
#include "capture/locate/labels.h"
#include "event/digest.h"
#include "event/rank_list.h"

namespace simple_trace::capture {
namespace {

std::atomic<uint64_t> hidden_ops{0};
std::atomic<uint64_t> optimizers_seen{0};

StorageSpan span_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !is_plain(tensor)) return {};
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return {storage_number(storage.unsafeGetStorageImpl()), tensor.storage_offset(), tensor.numel()};
}

void describe_gradient(const at::Tensor& gradient, const Needs& needs, TrainingEvent& event) {
  event.set(TrainingEvent::kHasGradient, true);
  event.gradient = span_of(gradient);
  // Any other gradient has had its statistics as an op's result.
  if (event.gradient.storage == 0 || !gradient.is_cpu() ||
      gradient.nbytes() >= gradient.unsafeGetTensorImpl()->unsafe_storage().nbytes()) {
    return;
  }
  TensorInfo info;
  TensorReader(needs).add(gradient, {.summary = true}, stats::Role::View, info);
  if (const auto& summary = info.stats.summary)
    event.gradient_norm = summary->all_finite() ? summary->norm : HUGE_VAL;
}

TrainingEvent training_event_of(TrainingEvent::Kind kind, ThreadState& thread,
                                const at::Tensor& parameter, const at::Tensor& local) {
  const ParameterNames::Name* name = thread.part<ParameterNames>().find(parameter);
  TrainingEvent event{
      .kind = kind, .name = name != nullptr ? name->parameter : Symbol(), .tensor = span_of(local)};
  event.set(TrainingEvent::kTrainable, parameter.requires_grad());
  event.set(TrainingEvent::kIsHalf, has_16_bits(local));
  event.set(TrainingEvent::kIsBuffer, name != nullptr && name->is_buffer);
  event.set(TrainingEvent::kIsDTensor, !local.is_same(parameter));
  event.set(TrainingEvent::kIsShard,
            !local.is_same(parameter) && local.numel() != parameter.numel());
  return event;
}

}  // namespace

void TrainingWatch::note_hidden_op() {
  hidden_ops.fetch_add(1, std::memory_order_relaxed);
}

void TrainingWatch::note_gradient(ThreadState& thread, ThreadSink& sink, const at::Tensor& leaf) {
  const Session& session = sink.session();
  const at::Tensor* gradient = gradient_of(leaf);
  const at::Tensor local = local_part(leaf);
  if (gradient == nullptr || !is_plain(local) ||
      !session.step_range.contains(session.steps->current()))
    return;
  TrainingEvent event = training_event_of(TrainingEvent::Kind::Gradient, thread, leaf, local);
  event.set(TrainingEvent::kOptimizerExists, is_training_expected());
  event.set(TrainingEvent::kOpsWereHidden, thread.part<TrainingWatch>().take_interruption(session));
  describe_gradient(local_part(*gradient), session.needs, event);
  sink.note_training_event(event);
}

bool TrainingWatch::take_interruption(const Session& session) {
  const uint64_t now = hidden_ops + session.interruptions();
  const uint64_t before = std::exchange(interruptions_, now);
  // What came before any training, such as joining a job, cannot have hidden a part of it.
  return before != 0 && before != now;
}

void TrainingWatch::begin(RunningCall& running, c10::ArrayRef<c10::IValue> arguments,
                          const Site* checkpoint) {
  if (const uint64_t session = running.sink->session().id; session != session_) [[unlikely]] {
    session_ = session;
    is_graph_off_ = is_stepping_ = false;
    checkpoint_ = nullptr;
    model_call_ = {};
    interruptions_ = 0;
    moves_.clear();
    in_place_updates_ = {};
    out_of_place_updates_ = {};
  }
  in_place_updates_.begin(running, arguments);
  if (running.parent == nullptr) out_of_place_updates_.begin(running, arguments);
  const Phase phase = running.call.where.phase;
  if (running.parent != nullptr || (phase != Phase::Forward && phase != Phase::Optimizer)) return;
  report_graph(running, checkpoint);
  if (const auto is_training = running.call.is_in_training_mode())
    report_mode(running, *is_training);
}

void TrainingWatch::report_mode(const RunningCall& running, bool is_training) {
  const PythonHooks* hooks = python_hooks;
  if (hooks == nullptr) return;
  const ModelCall call = hooks->model_call(
      extend_hash(mix(running.call.where.site->id), is_training ? 1 : 0, is_graph_off_ ? 1 : 0));
  if (std::exchange(model_call_, call) == call) return;
  TrainingEvent event{.kind = TrainingEvent::Kind::Mode, .at = running.call.head()};
  event.at.where.site = call.site;
  event.set(TrainingEvent::kModelIsInEval, call.is_in_eval);
  event.set(TrainingEvent::kLayerIsInEval, call.layer_is_in_eval);
  running.sink->note_training_event(event);
}

void TrainingWatch::report_graph(const RunningCall& running, const Site* checkpoint) {
  const bool is_graph_off = !c10::GradMode::is_enabled();
  if (is_graph_off == is_graph_off_ && checkpoint == checkpoint_) [[likely]]
    return;
  std::tie(is_graph_off_, checkpoint_) = std::pair(is_graph_off, checkpoint);
  TrainingEvent event{.kind = TrainingEvent::Kind::Graph, .at = running.call.head()};
  event.set(TrainingEvent::kGraphIsOff, is_graph_off);
  event.set(TrainingEvent::kInCheckpoint, checkpoint != nullptr);
  if (checkpoint != nullptr) event.at.where.site = checkpoint;
  running.sink->note_training_event(event);
}

void TrainingWatch::end(const RunningCall& running, c10::ArrayRef<c10::IValue> results) {
  if (running.is_sampled) in_place_updates_.end(running);
  if (running.parent == nullptr) out_of_place_updates_.end(running, results);
  const PythonHooks* hooks = python_hooks;
  if (!running.call.op->has(Fact::Bookkeeping) || hooks == nullptr) [[likely]]
    return;
  const bool is_stepping = current_labels(*running.thread).in_optimizer_step;
  if (std::exchange(is_stepping_, is_stepping) == is_stepping) return;
  std::vector<TrainingEvent> events;
  hooks->with_stepping_optimizer(/*with_states=*/false, [&](const SteppingOptimizer& optimizer) {
    is_stepping ? begin_step(optimizer, running) : void(events = end_step(optimizer, running));
  });
  // A consumer may print, and must not take its own lock while holding the interpreter's.
  for (TrainingEvent& event : events) {
    if (event.kind == TrainingEvent::Kind::Stepped) report_moves(*running.sink);
    running.sink->note_training_event(event);
  }
}

uint64_t TrainingWatch::number_of(const PyWeakRef& optimizer) {
  const auto known =
      std::ranges::find(optimizers_, optimizer, &std::pair<PyWeakRef, uint64_t>::first);
  if (known != optimizers_.end()) return known->second;
  std::erase_if(optimizers_, [](const auto& other) { return !other.first.alive(); });
  replicated_.clear();
  if (process::rank() != process::kNoRank) {
    for (const auto& [parameters, ranks, has_hook] : python_hooks.load()->visible_replicas()) {
      const Replicated replicated{Symbol(encode_ranks(ranks)), has_hook};
      for (const void* parameter : parameters) replicated_[parameter] = replicated;
    }
  }
  return optimizers_.emplace_back(optimizer, ++optimizers_seen).second;
}

void TrainingWatch::begin_step(const SteppingOptimizer& optimizer, const RunningCall& running) {
  before_step_.clear();
  TensorReader reader(running.sink->session().needs);
  for (void* address : optimizer.parameters) {
    const at::Tensor parameter = tensor_at(address);
    const at::Tensor local = local_part(parameter);
    if (parameter.requires_grad() && Sample::is_possible(local))
      before_step_.try_emplace(address, local, reader);
  }
  reader.send();
}

// The gradients are looked at only now, because a closure may compute them during the step.
std::vector<TrainingEvent> TrainingWatch::end_step(const SteppingOptimizer& optimizer,
                                                   const RunningCall& running) {
  std::vector<TrainingEvent> events;
  if (optimizer.parameters.empty()) return events;
  const Needs& needs = running.sink->session().needs;
  const uint64_t number = number_of(optimizer.optimizer);
  TensorReader reader(needs);
  for (size_t i = 0; i < optimizer.parameters.size(); ++i) {
    void* address = optimizer.parameters[i];
    const at::Tensor parameter = tensor_at(address);
    const at::Tensor local = local_part(parameter);
    TrainingEvent& held = events.emplace_back(
        training_event_of(TrainingEvent::Kind::Held, *running.thread, parameter, local));
    if (auto before = before_step_.extract(address); before && Sample::is_possible(local)) {
      moves_.push_back(
          {{.kind = TrainingEvent::Kind::Moved, .at = running.call.head(), .tensor = held.tensor},
           std::move(before.mapped()),
           Sample(local, reader)});
    }
    std::tie(held.updater, held.rate) = std::pair(number, optimizer.rates[i]);
    if (const at::Tensor* gradient = gradient_of(parameter))
      describe_gradient(local_part(*gradient), needs, held);
    if (const auto replicated = replicated_.find(address); replicated != replicated_.end()) {
      held.replicas = replicated->second.ranks;
      held.set(TrainingEvent::kCustomReduction, replicated->second.has_hook);
    }
  }
  reader.send();
  events.push_back(
      {.kind = TrainingEvent::Kind::Stepped, .at = running.call.head(), .updater = number});
  events.back().set(TrainingEvent::kOpsWereHidden, take_interruption(running.sink->session()));
  return events;
}

void TrainingWatch::report_moves(ThreadSink& sink) {
  settle_ready(moves_, [&](Move& move) {
    const std::vector<double>& before = move.before.values();
    const std::vector<double>& after = move.after.values();
    if (after.empty() || after.size() != before.size()) return;
    move.event.size = root_mean_square(before);
    move.event.moved = root_mean_square_distance(before, after);
    sink.note_training_event(move.event);
  });
}

}  // namespace simple_trace::capture
