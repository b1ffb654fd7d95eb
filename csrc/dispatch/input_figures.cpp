#include "dispatch/input_figures.h"

#include <algorithm>
#include <mutex>

#include "dispatch/known_storages.h"

namespace simple_trace::dispatch {
namespace {

using values::Role;

enum class Input : uint8_t { Unused, Shown, Unshown };

// An op that computes with a tensor shows that the program has waited for it. These do not.
bool may_come_too_early(const Frame& frame, const at::Tensor& tensor,
                        const KnownStorages::Entry& entry) {
  const Op& op = *frame.call.op;
  if (frame.serving.schema->ignores_values)
    return entry.is_in_flight() || entry.was_written_on_another_stream(tensor.device());
  // numpy() only lends the memory. A device's collectives queue up behind each other.
  if (op.is(Op::kView)) return entry.awaits == KnownStorages::Awaits::CopyToHost;
  return op.is(Op::kCollective) && entry.is_in_flight() && !tensor.is_cpu();
}

// Also sets `is_new`.
Input meet(Frame& frame, const at::Tensor& tensor, TensorInfo& info) {
  const Op& op = *frame.call.op;
  const std::lock_guard lock(process::mutex());
  KnownStorages& known = KnownStorages::of_session(frame.lane->session().id);
  const auto [entry, is_new] = known.meet(tensor.unsafeGetTensorImpl()->unsafe_storage(), frame);
  info.is_new = is_new;
  if ((frame.serving.schema->ignores_values && !op.is(Op::kExamines)) ||
      (info.written && op.is(Op::kOverwrites)) || may_come_too_early(frame, tensor, *entry)) {
    return Input::Unused;
  }
  const bool shown = tensor.is_cpu() ? entry->shown_in != 0 : entry->shown_in == known.epoch;
  if (info.fills_storage) {
    entry->shown_in = known.epoch;
    entry->awaits = KnownStorages::Awaits::Nothing;
  }
  return shown ? Input::Shown : Input::Unshown;
}

c10::SmallVector<uint64_t, 8> sorted_written_storages(const Frame& frame) {
  c10::SmallVector<uint64_t, 8> storages;
  if (frame.written.empty()) return storages;
  for (const Value& value : frame.call.arguments) {
    if (value.kind == Value::Kind::Tensor && value.tensor.written)
      storages.push_back(value.tensor.storage);
  }
  std::ranges::sort(storages);
  return storages;
}

}  // namespace

void meet_inputs(Frame& frame, const std::vector<DescribedTensor>& arguments) {
  const Op& op = *frame.call.op;
  const Session& session = frame.lane->session();
  if (op.is(Op::kReplay)) {
    const std::lock_guard lock(process::mutex());
    ++KnownStorages::of_session(session.id).epoch;
  }
  const bool examines = op.is(Op::kExamines) && (frame.parent == nullptr || !op.is(Op::kView));
  // A view may be of memory that is still to be filled, and the ops inside a composite do the
  // reading.
  if (frame.inside_kernel || (op.is(Op::kView | Op::kDelegates) && !examines)) return;
  const Details& details = session.details;
  const auto written = sorted_written_storages(frame);
  Readings readings(details);
  for (const auto& [tensor, position] : arguments) {
    TensorInfo& info = frame.call.arguments[position].tensor;
    const Input input = info.storage != 0 ? meet(frame, *tensor, info) : Input::Unused;
    if (input == Input::Unused || !details.for_analysis) continue;
    const bool lasts = !std::ranges::binary_search(written, info.storage);
    // On an accelerator, one launch then serves the whole op. A custom op may write to anything.
    const bool can_wait = lasts && !tensor->is_cpu() && op.is(Op::kTorchKernel);
    if (examines || op.is(Op::kCollective) || (input == Input::Unshown && !can_wait)) {
      readings.add(*tensor, details.figures, Role::Input, info);
    } else if (input == Input::Unshown) {
      frame.unread.push_back({position, *tensor, Role::Input});
    } else if (details.figures.summary && lasts) {
      frame.unread.push_back({position, *tensor, Role::Suspect});
    }
  }
  readings.send();
}

void add_unread_inputs(Frame& frame, bool in_doubt, Readings& readings) {
  const bool too_early_to_tell = readings.awaits_results();
  for (const auto& [position, tensor, role] : frame.unread) {
    if (role == Role::Suspect && !in_doubt && !too_early_to_tell) continue;
    readings.add(tensor, frame.lane->session().details.figures,
                 in_doubt || tensor.is_cpu() ? Role::Input : role,
                 frame.call.arguments[position].tensor);
    frame.call.arguments_reread = true;
  }
}

void read_inputs_after_error(Frame& frame) {
  // Reading with torch's ops takes memory, which would change what the program makes of the error.
  if (frame.accelerator && frame.call.error.find("out of memory") != std::string::npos) return;
  Readings readings(frame.lane->session().details);
  add_unread_inputs(frame, /*in_doubt=*/true, readings);
  readings.send();
}

}  // namespace simple_trace::dispatch
