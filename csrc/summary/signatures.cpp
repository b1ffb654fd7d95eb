#include "summary/signatures.h"

#include <algorithm>
#include <cmath>

#include "report/value_text.h"
#include "stats/moments.h"

namespace simple_trace {
namespace {

using How = OpSignature::How;

constexpr size_t kMostParts = 256;
constexpr size_t kMostIdleStreams = 256;
constexpr size_t kMostEndedWaiting = 1 << 16;
constexpr size_t kMostStoragesFollowed = 500'000;

bool only_handles_memory(const Op& op) {
  return op.is(Op::kView | Op::kAllocation);
}

void add_part(std::vector<uint32_t>& parts, uint32_t part) {
  if (parts.size() < kMostParts && std::ranges::count(parts, part) == 0) parts.push_back(part);
}

void include_in(std::optional<ValueRange>& range, const std::optional<ValueRange>& other) {
  if (range && other) range->include(*other);
  if (!range) range = other;
}

}  // namespace

std::optional<ValueRange> ValueRange::of(const TensorInfo& tensor) {
  const auto& summary = tensor.stats.summary;
  if (!summary || !std::isfinite(summary->min) || !std::isfinite(summary->max)) return std::nullopt;
  const double deviation = stats::Moments::of(*summary, tensor.elements()).deviation;
  const double masked = static_cast<double>(summary->neginf) / std::max(1.0, tensor.elements());
  if (std::isfinite(deviation))
    return {{summary->min, summary->max, summary->mean, deviation, masked}};
  const double half_width = summary->max / 2 - summary->min / 2;
  return {{summary->min, summary->max, summary->min + half_width, half_width, masked}};
}

void ValueRange::include(const ValueRange& other) {
  min = std::min(min, other.min);
  max = std::max(max, other.max);
  negative_infinities = std::max(negative_infinities, other.negative_infinities);
  if (other.deviation > deviation)
    std::tie(mean, deviation) = std::tie(other.mean, other.deviation);
}

void OpSignatures::add(const recording::ReadEvent& event) {
  Stream& stream = streams_[event.stream];
  if (event.kind == recording::ReadEvent::Kind::CallInto) return begin(stream, *event.call);
  end(stream, *event.call, event.returned());
  if (stream.open.empty() || stream.ended.size() > kMostEndedWaiting) count_ended(stream);
  if (stream.open.empty() && streams_.size() > kMostIdleStreams) streams_.erase(event.stream);
}

std::optional<uint32_t> OpSignatures::signature_of(const Call& call) {
  key_.assign(call.op->name.text()).append(" ").append(call.op->kernel.text()).append(" ");
  append_values(key_, call.arguments, {});
  if (const auto found = numbers_.find(key_); found != numbers_.end()) return found->second;
  if (all.size() == kMost) return std::nullopt;
  OpSignature& signature = all.emplace_back(OpSignature{call, {}});
  signature.ranges.resize(call.arguments.size());
  for (Value& value : signature.call.arguments) {
    value.tensor.stats.clear();
    value.tensor.parameter = value.tensor.role = {};
  }
  return numbers_[key_] = all.size() - 1;
}

void OpSignatures::begin(Stream& stream, const Call& call) {
  processes_[call.thread.pid].storages.begin(call);
  const auto number = call.op->is(Op::kNote) ? std::nullopt : signature_of(call);
  calls_left_out += !number && !call.op->is(Op::kNote) ? 1 : 0;
  if (number) note_argument_ranges(all[*number], call);
  bool inside_kernel = false;
  if (!stream.open.empty()) {
    OpenCall& parent = stream.open.back();
    const Op* outer = parent.signature ? all[*parent.signature].call.op : nullptr;
    inside_kernel = parent.inside_kernel || (outer != nullptr && !outer->is(Op::kDelegates) &&
                                             !has_composite_kernel(*outer));
    parent.computes_through_parts |=
        !only_handles_memory(*call.op) || (outer != nullptr && only_handles_memory(*outer));
    if (number) add_part(parent.parts, *number);
  }
  stream.open.push_back({number, inside_kernel, stream.ended.size()});
}

void OpSignatures::end(Stream& stream, const Call& call, bool returned) {
  const OpenCall open = std::move(stream.open.back());
  stream.open.pop_back();
  // On an accelerator, some arguments get their statistics only now.
  if (open.signature &&
      std::ranges::none_of(call.results, [](const Value& result) { return result.tensor.written; }))
    note_argument_ranges(all[*open.signature], call);
  note_result_ranges(call);
  // The program asked neither for a fallback's copies nor for the CPU's work.
  if (call.fell_back_to_cpu) stream.ended.resize(open.first_ended);
  if (!open.signature) return;
  OpSignature& signature = all[*open.signature];
  const Op& op = *call.op;
  const bool decomposed =
      op.is(Op::kDelegates) || (has_composite_kernel(op) && open.computes_through_parts);
  const How how = call.fell_back_to_cpu ? How::Fallback
                  : decomposed          ? How::Decomposed
                                        : How::Kernel;
  signature.how = std::max(signature.how, how);
  signature.returned |= returned;
  for (const uint32_t part : open.parts) {
    if (decomposed) add_part(signature.parts, part);
  }
  stream.ended.push_back(
      {*open.signature, std::max<int64_t>(0, call.duration_ns), !open.inside_kernel});
}

void OpSignatures::count_ended(Stream& stream) {
  for (const EndedCall& ended : stream.ended) {
    OpSignature& signature = all[ended.signature];
    ++signature.calls;
    signature.total_ns += std::min(ended.duration_ns, INT64_MAX - signature.total_ns);
    signature.is_asked_for |= ended.is_asked_for;
  }
  stream.ended.clear();
  for (OpenCall& open : stream.open) open.first_ended = 0;
}

// An argument has statistics only the first time that it is met, so its storage's are used.
void OpSignatures::note_argument_ranges(OpSignature& signature, const Call& call) {
  auto& contents = processes_[call.thread.pid].ranges;
  for (size_t i = 0; i < std::min(call.arguments.size(), signature.ranges.size()); ++i) {
    if (call.arguments[i].kind != Value::Kind::Tensor) continue;
    const TensorInfo& tensor = call.arguments[i].tensor;
    std::optional<ValueRange> range = ValueRange::of(tensor);
    if (range && tensor.fills_storage) contents[tensor] = range;
    if (const auto* known = contents.find(tensor.storage); !range && known != nullptr)
      range = *known;
    include_in(signature.ranges[i], range);
  }
}

void OpSignatures::note_result_ranges(const Call& call) {
  auto& [coverage, storages, contents] = processes_[call.thread.pid];
  storages.end(call);
  if (contents.all().size() > kMostStoragesFollowed) contents.all().clear();
  for (const Value& result : call.results) {
    if (!model::has_storage(result)) continue;
    const std::optional<ValueRange> range = ValueRange::of(result.tensor);
    std::optional<ValueRange>& known = contents[result.tensor];
    if (call.op->is(Op::kAllocation) || (range && result.tensor.fills_storage)) {
      known = range;
    } else {
      include_in(known, range);
    }
  }
}

}  // namespace simple_trace
