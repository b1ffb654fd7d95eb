#include "capture/collectors/stats/selection.h"

#include <algorithm>
#include <mutex>

#include "capture/collectors/stats/accelerator.h"
#include "capture/collectors/stats/known_storages.h"
#include "capture/collectors/stats/touched.h"
#include "capture/describe/tensor_memory.h"

namespace simple_trace::capture {
namespace {

using stats::Role;

using Awaits = KnownStorages::Awaits;

constexpr size_t kMaxRecent = 8;
// A program may reserve far more memory than it will ever touch.
constexpr size_t kMaxUnwrittenBytesOnHost = 256 << 20;

constexpr stats::Wanted kTouched{.summary = true, .partial = true};

enum class Input : uint8_t { Unused, Known, Unknown };

// If an op computes with a tensor, the program must have waited for its values. The ops here prove
// no such thing, so their inputs may still be on their way.
bool may_come_too_early(const RunningCall& running, const at::Tensor& tensor,
                        const KnownStorages::Entry& entry) {
  const Op& op = *running.call.op;
  if (ignores_values(op))
    return entry.is_in_flight() || entry.was_written_on_another_stream(tensor.device());
  // numpy() only shares the memory, and a device runs its collectives in order without a wait.
  if (op.is(Op::kView)) return entry.awaits == KnownStorages::Awaits::CopyToHost;
  return op.is(Op::kCollective) && entry.is_in_flight() && !tensor.is_cpu();
}

// Records that the op uses this tensor, and sets `info.is_new`.
Input note_use(RunningCall& running, const at::Tensor& tensor, Value& argument,
               bool is_read_whole) {
  const Op& op = *running.call.op;
  TensorInfo& info = argument.tensor;
  const std::lock_guard lock(process::mutex());
  KnownStorages& known = KnownStorages::of(running.sink->session());
  const auto [entry, is_new] =
      known.note_use(tensor.unsafeGetTensorImpl()->unsafe_storage(), running);
  info.is_new = is_new;
  if ((ignores_values(op) && !op.is(Op::kExamines)) || (info.written && op.is(Op::kOverwrites)) ||
      may_come_too_early(running, tensor, *entry)) {
    return Input::Unused;
  }
  if (entry->awaits == Awaits::Opaque || running.call.is_opaque_argument(argument)) {
    // Activations may be offloaded, and come back as copies.
    running.copies_opaque = info.fills_storage && op.has(Fact::Copies, Fact::Clones);
    return Input::Unused;
  }
  const bool is_known = tensor.is_cpu() ? entry->read_in != 0 : entry->read_in == known.epoch;
  if (info.fills_storage && is_read_whole) {
    entry->read_in = known.epoch;
    entry->awaits = KnownStorages::Awaits::Nothing;
  }
  return is_known ? Input::Known : Input::Unknown;
}

c10::SmallVector<uint64_t, 8> sorted_written_storages(const RunningCall& running) {
  c10::SmallVector<uint64_t, 8> storages;
  if (running.written.empty()) return storages;
  for (const Value& value : running.call.arguments) {
    if (value.kind == Value::Kind::Tensor && value.tensor.written)
      storages.push_back(value.tensor.storage);
  }
  std::ranges::sort(storages);
  return storages;
}

bool is_reusable(const at::Tensor& tensor) {
  return is_plain(tensor) && !tensor.is_conj() && !tensor.is_neg() && is_readable(tensor);
}

// Whether it merely hands on memory that something else has filled.
bool passes_on(const Op& op) {
  return op.is(Op::kView | Op::kDelegates) && !op.is(Op::kBringsData);
}

Awaits awaited_by(const RunningCall& running, const DescribedTensor& result) {
  const Op& op = *running.call.op;
  if (running.call.is_opaque_result(result.position) ||
      (running.copies_opaque && running.call.results[result.position].tensor.fills_storage))
    return Awaits::Opaque;
  // With deterministic algorithms on, an allocation fills its result with NaN.
  if (op.is(Op::kAllocation) ||
      (running.parent != nullptr && running.parent->call.op->is(Op::kAllocation))) {
    return Awaits::FirstWrite;
  }
  if (op.is(Op::kCollective)) return Awaits::Collective;
  return running.copies_late && result.tensor->is_cpu() ? Awaits::CopyToHost : Awaits::Nothing;
}

// Whether a result's memory holds its values yet. Keeps track of that as a side effect.
bool has_values(RunningCall& running, const DescribedTensor& result, bool is_read_whole) {
  const Op& op = *running.call.op;
  const at::Tensor& tensor = *result.tensor;
  TensorInfo& info = running.call.results[result.position].tensor;
  const Awaits awaits = awaited_by(running, result);
  if (running.inside_kernel && op.is(Op::kView)) return false;
  if (passes_on(op) && op.is(Op::kAllocation | Op::kCollective)) return false;
  if (running.inside_kernel || info.storage == 0) return awaits == Awaits::Nothing;

  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  const std::lock_guard lock(process::mutex());
  KnownStorages& known = KnownStorages::of(running.sink->session());
  if (passes_on(op)) {
    KnownStorages::Entry* entry = known.find(storage);
    if (entry == nullptr) return true;
    // A composite may have filled what it allocated through a pointer.
    if (entry->awaits == Awaits::FirstWrite && !op.is(Op::kView)) {
      if (!info.written || info.fills_storage) entry->awaits = Awaits::Nothing;
      return true;
    }
    return entry->awaits == Awaits::Nothing &&
           !entry->was_written_on_another_stream(tensor.device());
  }
  const auto [entry, is_new] = known.note_use(storage, running);
  info.is_new = is_new;
  entry->as_source = {};
  // An op may hand one of its arguments back among its opaque results.
  if (awaits == Awaits::Opaque && !is_new && !info.written) return false;
  // A custom op may return what an op inside it has left opaque, or has yet to fill.
  const bool custom = !op.is(Op::kTorchKernel | Op::kOverwrites);
  if (awaits == Awaits::Nothing && custom &&
      (entry->is_in_flight() || (entry->awaits == Awaits::Opaque && !info.written)))
    return false;
  const bool covers_storage = info.fills_storage && is_read_whole;
  if (awaits != Awaits::Nothing || !info.written || covers_storage) entry->awaits = awaits;
  if (covers_storage || entry->is_in_flight())
    entry->read_in = entry->awaits == Awaits::Nothing ? known.epoch : 0;
  if (runs_eagerly(tensor.device())) entry->stream = current_stream(tensor.device()).id();
  return awaits == Awaits::Nothing;
}

// Whether statistics taken inside the call still hold when it returns. They may not if its kernel
// writes through a pointer, which none of torch's composites does on an accelerator.
bool only_calls_ops(const RunningCall& running) {
  const Op& op = *running.call.op;
  const bool is_known_to = op.has(Fact::PassesResultsOn) ||
                           (running.accelerator && op.has(Fact::Aten) && op.is(Op::kDelegates));
  return op.is(Op::kView) || (is_known_to && !running.serving.keys.has(c10::DispatchKey::Python));
}

// Nested views and composite ops would only repeat the rows of another result.
bool needs_rows(const RunningCall& running, const TensorInfo& result, const Needs& needs) {
  const Op& op = *running.call.op;
  if (needs.wants_rows_of != nullptr && !needs.wants_rows_of(running.call, result)) return false;
  if (op.is(Op::kView)) return running.parent == nullptr;
  return !op.is(Op::kDelegates) && (!running.inside_kernel || only_calls_ops(*running.parent));
}

// Memory that the program or an extension has allocated may be written with no op.
bool may_be_written_unseen(const RunningCall& running, const at::Tensor& tensor,
                           const TensorInfo& info) {
  return running.call.op->is(Op::kAllocation) && !running.inside_kernel && !info.written &&
         (running.parent == nullptr || !running.parent->call.op->has(Fact::Aten)) &&
         info.storage != 0 && (tensor.is_floating_point() || tensor.is_complex()) &&
         (!tensor.is_cpu() || tensor.nbytes() <= kMaxUnwrittenBytesOnHost);
}

// The elements that a gather has picked from its first argument are its result.
void blame_gathered_elements(Call& call) {
  auto& touched = call.arguments[0].tensor.stats.touched = call.results[0].tensor.stats.summary;
  if (touched) touched->is_partial = call.arguments_reread = true;
}

// An output shows what was really read, and a dump depends on that.
bool infers_casts(const RunningCall& running, const Needs& needs) {
  return running.accelerator && !needs.exact_stats && !needs.whole_stats;
}

// Gives the result of a cast the statistics that follow from its source's, if there are such.
bool infer_from_source(RunningCall& running, const at::Tensor& result, TensorInfo& info) {
  if (!running.call.op->has(Fact::Casts, Fact::Clones) || running.unread.size() != 1) return false;
  const auto& [position, source, role] = running.unread.front();
  if (role != Role::Suspect || !running.call.arguments[position].tensor.fills_storage) return false;
  const std::lock_guard lock(process::mutex());
  KnownStorages& known = KnownStorages::of(running.sink->session());
  if (KnownStorages::Entry* entry = known.find(source.storage()))
    info.late = entry->as_source.infer(source, result, known.epoch);
  return info.late != nullptr;
}

void note_cast_source(const RunningCall& running, const at::Tensor& result,
                      const TensorInfo& info) {
  if (!info.late || !info.fills_storage || result.is_neg()) return;
  const std::lock_guard lock(process::mutex());
  KnownStorages& known = KnownStorages::of(running.sink->session());
  if (KnownStorages::Entry* entry = known.find(result.storage()))
    entry->as_source = {result, info.late, known.epoch};
}

// The statistics of the same numbers in another shape.
struct WithoutBox final : PendingStats {
  explicit WithoutBox(std::shared_ptr<const PendingStats> late) : inner(std::move(late)) {}

  [[nodiscard]] bool ready() const override { return inner->ready(); }
  void wait(stats::Wait how) const override { inner->wait(how); }
  [[nodiscard]] stats::TensorStats get() const override {
    stats::TensorStats stats = inner->get();
    stats.box = nullptr;
    return stats;
  }

  std::shared_ptr<const PendingStats> inner;
};

}  // namespace

void read_new_inputs(RunningCall& running, const std::vector<DescribedTensor>& arguments) {
  const Op& op = *running.call.op;
  Session& session = running.sink->session();
  if (op.is(Op::kReplay)) {
    const std::lock_guard lock(process::mutex());
    ++KnownStorages::of(session).epoch;
  }
  const bool examines = op.is(Op::kExamines) && (running.parent == nullptr || !op.is(Op::kView));
  // A view's input may not have been filled yet, and a composite's nested ops read its inputs.
  if (running.inside_kernel || (op.is(Op::kView | Op::kDelegates) && !examines)) return;
  const Needs& needs = session.needs;
  const Details& details = needs.details;
  const auto written = sorted_written_storages(running);
  TensorReader reader(needs);
  for (const auto& [tensor, position] : arguments) {
    Value& argument = running.call.arguments[position];
    TensorInfo& info = argument.tensor;
    if (info.form.text().starts_with("sparse") && needs.input_stats && !info.written)
      running.unread.push_back({position, *tensor, Role::Suspect});
    const Touch::Kind touch = position == 0 ? running.touch.kind : Touch::None;
    const Input input = info.storage != 0
                            ? note_use(running, *tensor, argument, touch == Touch::None)
                            : Input::Unused;
    if (input == Input::Unused || !needs.input_stats) continue;
    if (touch != Touch::None) {
      if (touch == Touch::Updates && input == Input::Unknown) {
        if (const at::Tensor before = touched_values(running.touch); before.defined())
          reader.add(before, kTouched, Role::Input, info);
      }
      continue;
    }
    const bool lasts = !std::ranges::binary_search(written, info.storage);
    // On an accelerator, reading inputs together with the results takes only one launch. That is
    // not safe for a custom op, which may write to any argument.
    const bool can_wait = lasts && !tensor->is_cpu() && op.is(Op::kTorchKernel);
    if (examines || op.is(Op::kCollective) || (input == Input::Unknown && !can_wait)) {
      reader.add(*tensor, details.stats, Role::Input, info);
    } else if (input == Input::Unknown) {
      running.unread.push_back({position, *tensor, Role::Input});
    } else if (details.stats.summary && lasts) {
      running.unread.push_back({position, *tensor, Role::Suspect});
    }
  }
  reader.send();
}

void add_unread_inputs(RunningCall& running, bool in_doubt, TensorReader& reader) {
  const bool too_early_to_tell = reader.awaits_results();
  for (const auto& [position, tensor, role] : running.unread) {
    if (role == Role::Suspect && !in_doubt && !too_early_to_tell) continue;
    reader.add(tensor, running.sink->session().needs.details.stats,
               in_doubt || tensor.is_cpu() ? Role::Input : role,
               running.call.arguments[position].tensor);
    running.call.arguments_reread = true;
  }
}

void read_inputs_after_error(RunningCall& running) {
  // Reading with torch's ops takes memory, which could spoil the program's recovery from the error.
  if (running.accelerator && running.call.ran_out_of_memory()) return;
  TensorReader reader(running.sink->session().needs);
  add_unread_inputs(running, /*in_doubt=*/true, reader);
  reader.send();
}

bool ResultStats::Recent::describes(const at::Tensor& tensor) const {
  if (data != tensor.const_data_ptr() || dtype != tensor.scalar_type() || numel != tensor.numel()) {
    return false;
  }
  // A summary does not depend on the order of the values.
  return (contiguous && tensor.is_contiguous()) ||
         (gapless && !wanted.hash && tensor.is_non_overlapping_and_dense()) ||
         (tensor.sizes().equals(sizes) && tensor.strides().equals(strides));
}

void ResultStats::begin(RunningCall& running, c10::ArrayRef<c10::IValue> arguments) {
  const std::optional<size_t> flag = running.serving.schema->non_blocking;
  running.copies_late = running.accelerator && !running.sink->session().needs.details.sync &&
                        flag && arguments[*flag].isBool() && arguments[*flag].toBool();
  running.copies_opaque = false;
  if (running.parent == nullptr) forget_readings();
  running.readings_before = readings_;
}

void ResultStats::fill(RunningCall& running, const std::vector<DescribedTensor>& results,
                       const Needs& needs) {
  if (!only_calls_ops(running)) forget_readings();
  uint64_t oldest_usable = running.readings_before;
  if (running.call.op->is(Op::kView)) {
    for (const RunningCall* f = running.parent; f != nullptr && only_calls_ops(*f); f = f->parent) {
      oldest_usable = f->readings_before;
    }
  }
  const Op& op = *running.call.op;
  if (!needs.view_stats && passes_on(op)) return;
  // The diff needs sketches only of kernels' results. Nested ops get one too, because a kernel may
  // return a nested op's result, and reading that again would cost more than the sketch.
  stats::Wanted stats = needs.details.stats;
  stats.sketch &= !op.is(Op::kView) || op.is(Op::kBringsData);
  // On an accelerator each reading costs a launch. Rules use neither views nor the insides of
  // kernels, so those are read only for a consumer that prints each call.
  const bool worth_a_launch = (needs.waits_for_devices && !is_inside_collective(running)) ||
                              !(passes_on(op) || running.inside_kernel);
  const bool infers = infers_casts(running, needs);

  TensorReader reader(needs, may_wait_for(running));
  c10::SmallVector<std::pair<const DescribedTensor*, stats::Wanted>, 8> fresh;
  bool in_doubt = running.copies_late && !results.empty() && results.front().tensor->is_cpu();
  for (const DescribedTensor& result : results) {
    const at::Tensor& tensor = *result.tensor;
    TensorInfo& info = running.call.results[result.position].tensor;
    stats.rows = needs.details.stats.rows && needs_rows(running, info, needs);
    const at::Tensor touched = running.touch.pick ? touched_values(running.touch) : at::Tensor();
    const bool is_skipped = stays_unread(running, tensor, info);
    if (!has_values(running, result, !touched.defined() && !is_skipped)) {
      if (needs.input_stats && stats.summary && may_be_written_unseen(running, tensor, info))
        reader.add(tensor, {.summary = true}, Role::Unwritten, info);
    } else if (touched.defined()) {
      if (worth_a_launch || touched.is_cpu()) reader.add(touched, kTouched, Role::Result, info);
    } else if (running.wanted && !reuse(tensor, stats, oldest_usable, info) && !is_skipped &&
               (worth_a_launch || own_device(tensor).is_cpu())) {
      const Role role = passes_on(op) ? Role::View : Role::Result;
      if (op.has(Fact::MakesZeros)) {
        reader.add_zeros(tensor, stats, role, info);
      } else if (infers && infer_from_source(running, tensor, info)) {
        continue;
      } else {
        reader.add(tensor, stats, role, info);
      }
      // Only views, casts and the ops around this one could use its statistics again.
      if (needs.view_stats || infers) fresh.emplace_back(&result, stats);
    }
    const auto& summary = info.stats.any_summary();
    in_doubt |= summary && !summary->all_finite();
  }
  if (running.touch.kind == Touch::Gathers && in_doubt) blame_gathered_elements(running.call);
  add_unread_inputs(running, in_doubt, reader);
  reader.send();

  for (const auto& [result, wanted] : fresh) {
    const TensorInfo& info = running.call.results[result->position].tensor;
    infers ? note_cast_source(running, *result->tensor, info)
           : remember(*result->tensor, wanted, info);
  }
  if (stats.sketch && !running.inside_kernel && !op.is(Op::kDelegates)) return;
  for (const DescribedTensor& result : results) {
    stats::TensorStats& unused = running.call.results[result.position].tensor.stats;
    unused.sketch.reset();
    if (running.inside_kernel || !op.is(Op::kView)) unused.rows.reset();
  }
}

bool ResultStats::reuse(const at::Tensor& tensor, stats::Wanted wanted, uint64_t oldest_usable,
                        TensorInfo& info) const {
  if (recent_.empty() || !is_reusable(tensor)) return false;
  const auto found = std::ranges::find_if(recent_, [&](const Recent& recent) {
    return recent.serial >= oldest_usable && recent.wanted.covers(wanted) &&
           recent.describes(tensor) && (!wanted.rows || tensor.sizes().equals(recent.sizes));
  });
  if (found == recent_.end()) return false;
  const bool keeps_box =
      (!found->stats.box && !found->late) ||
      (tensor.sizes().equals(found->sizes) && tensor.strides().equals(found->strides));
  if (!keeps_box && !found->late) return false;
  info.stats = found->stats;
  info.late = keeps_box ? found->late : std::make_shared<WithoutBox>(found->late);
  return true;
}

void ResultStats::remember(const at::Tensor& tensor, stats::Wanted wanted, const TensorInfo& info) {
  if (!is_reusable(tensor)) return;
  if (recent_.size() == kMaxRecent) recent_.erase(recent_.begin());
  recent_.push_back({readings_++,
                     tensor.const_data_ptr(),
                     tensor.scalar_type(),
                     {tensor.sizes().begin(), tensor.sizes().end()},
                     {tensor.strides().begin(), tensor.strides().end()},
                     tensor.numel(),
                     tensor.is_contiguous(),
                     tensor.is_non_overlapping_and_dense(),
                     wanted,
                     info.stats,
                     info.late});
}

}  // namespace simple_trace::capture
