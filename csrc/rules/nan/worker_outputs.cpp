#include "rules/nan/worker_outputs.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/mailbox.h"
#include "recording/value_codec.h"

namespace simple_trace::rules::nan {
namespace {

using recording::ByteReader;
using recording::ByteWriter;

constexpr size_t kMostPostedInputs = 4;

bool is_close(double a, double b) {
  return (std::isnan(a) && std::isnan(b)) ||
         std::abs(a - b) <= 1e-5 * std::max(std::abs(a), std::abs(b));
}

bool are_same_values(const stats::Summary& a, const stats::Summary& b) {
  return counts_of(a) == counts_of(b) && is_close(a.min, b.min) && is_close(a.max, b.max) &&
         is_close(a.norm, b.norm);
}

bool may_be_part(const stats::Summary& part, const stats::Summary& whole) {
  return part.nan <= whole.nan && part.posinf <= whole.posinf && part.neginf <= whole.neginf &&
         !(part.min < whole.min) && !(part.max > whole.max) && part.norm <= whole.norm * (1 + 1e-5);
}

// The worker outputs from one line that the values may have come from.
struct Candidates {
  const WorkerOutput* earliest = nullptr;
  const WorkerOutput* latest = nullptr;

  void add(const WorkerOutput& worker_output) {
    if (earliest == nullptr || worker_output.time_ns < earliest->time_ns) earliest = &worker_output;
    if (latest == nullptr || latest->time_ns < worker_output.time_ns) latest = &worker_output;
  }
  // Workers run ahead of their parent, which takes their batches in order.
  [[nodiscard]] Taint likeliest() const {
    TaintPath path = *earliest->taint;
    path.is_ambiguous |= CallId::of(path.origin->call) != CallId::of(latest->taint->origin->call);
    return std::make_shared<TaintPath>(std::move(path));
  }
};

// One taint for each line that the values may have come from, the likeliest first.
std::vector<Taint> sources_of(const Origin& arrival, std::span<const WorkerOutput> worker_outputs) {
  const stats::Summary& arrived = *arrival.arrived->stats.summary;
  using ByLine = std::map<std::pair<const Site*, const Op*>, Candidates>;
  ByLine same;
  ByLine containing;
  for (const WorkerOutput& worker_output : worker_outputs) {
    const Call& call = worker_output.taint->origin->call;
    const bool is_other_ranks =
        call.thread.rank != arrival.call.thread.rank && call.thread.rank != process::kNoRank;
    if (is_other_ranks || call.thread.pid == arrival.call.thread.pid ||
        worker_output.time_ns > arrival.call.time_ns)
      continue;
    if (are_same_values(arrived, worker_output.summary))
      same[{call.where.site, call.op}].add(worker_output);
    if (!arrival.arrived->fills_storage && may_be_part(arrived, worker_output.summary))
      containing[{call.where.site, call.op}].add(worker_output);
  }
  std::vector<Candidates> sources;
  for (const auto& [line, candidates] : same.empty() ? containing : same)
    sources.push_back(candidates);
  // The values are likelier to be those of a line that has only just begun to make some.
  std::ranges::sort(sources, {}, [](const Candidates& source) {
    return std::pair(source.latest->taint->origin->times_before, source.latest->time_ns);
  });
  std::vector<Taint> taints(sources.size());
  std::ranges::transform(sources, taints.begin(), &Candidates::likeliest);
  return taints;
}

void write_call(ByteWriter& out, const Call& call) {
  const Site& site = *call.where.site;
  for (const Symbol symbol : {call.op->name, call.op->kernel, site.module, site.file,
                              site.caller_file, site.text, site.caller_text, call.thread.name}) {
    out.text(symbol.text());
  }
  for (const int32_t number :
       {site.line, site.caller_line, call.thread.pid, call.thread.tid, call.thread.rank})
    out.signed_number(number);
  out.number(call.op->traits);
  out.number(call.index);
}

Call read_call(ByteReader& in) {
  std::array<Symbol, 8> texts;
  for (Symbol& text : texts) text = Symbol(in.text());
  std::array<int32_t, 5> numbers{};
  for (int32_t& number : numbers) number = static_cast<int32_t>(in.signed_number());
  const auto [name, kernel, module, file, caller_file, text, caller_text, thread] = texts;
  const auto [line, caller_line, pid, tid, rank] = numbers;
  return {.op = &Op::intern(name, kernel, static_cast<uint16_t>(in.number())),
          .thread = {pid, tid, rank, thread},
          .index = in.number(),
          .where = {.phase = Phase::Forward,
                    .site = &Site::intern(
                        {module, file, line, caller_file, caller_line, text, caller_text})}};
}

void write_input(ByteWriter& out, const Value& input) {
  for (const Symbol symbol : {input.name, input.tensor.dtype, input.tensor.device})
    out.text(symbol.text());
  out.number(input.tensor.shape.size());
  for (const int64_t size : input.tensor.shape) out.signed_number(size);
  recording::encode_stats(out, input.tensor.stats);
}

void read_input(ByteReader& in, Values& inputs) {
  TensorInfo& tensor = inputs.add(Value::Kind::Tensor, Symbol(in.text())).tensor;
  tensor.dtype = Symbol(in.text());
  tensor.device = Symbol(in.text());
  for (uint64_t rank = in.number(); rank > 0; --rank) tensor.shape.push_back(in.signed_number());
  tensor.stats = recording::decode_stats(in);
}

WorkerOutput read_worker_output(ByteReader in) {
  const stats::Summary summary = recording::decode_stats(in).summary.value_or(stats::Summary{});
  const int64_t time_ns = in.signed_number();
  Origin origin{.kind = static_cast<Origin::Kind>(in.number()), .call = read_call(in)};
  if (in.number() != 0) origin.outermost = read_call(in);
  origin.times_before = in.number();
  origin.tensor_text = in.text();
  origin.cause = in.text();
  if (const uint64_t storage = in.number(); storage != 0)
    origin.arrived = {.storage = storage, .stats = recording::decode_stats(in)};
  Call whole = origin.call;
  while (!in.empty()) read_input(in, whole.arguments);
  origin.whole_call = std::make_shared<Call>(std::move(whole));
  return {summary, time_ns,
          std::make_shared<TaintPath>(TaintPath{std::make_shared<Origin>(std::move(origin))})};
}

// A worker's own input may be the parent's data. After a fork it is even the same storage.
Taint among_held(const TensorInfo& in_worker, std::span<const TaintedStorage> held) {
  const auto fits = [&](const TaintedStorage& one) {
    return one.summary && in_worker.stats.summary &&
           may_be_part(*in_worker.stats.summary, *one.summary);
  };
  const auto same = std::ranges::find(held, in_worker.storage, &TaintedStorage::storage);
  if (same != held.end() && (!same->summary || fits(*same))) return same->taint;
  return std::ranges::count_if(held, fits) == 1 ? std::ranges::find_if(held, fits)->taint : nullptr;
}

Taint with_masks_traced(const Taint& taint, std::span<const WorkerOutput> worker_outputs) {
  Origin origin = *taint->origin;
  for (Taint& mask : origin.masks) mask = traced_to_worker(mask, worker_outputs);
  TaintPath path = *taint;
  path.origin = std::make_shared<Origin>(std::move(origin));
  path.shares.clear();
  return std::make_shared<TaintPath>(std::move(path));
}

}  // namespace

Taint traced_to_worker(const Taint& taint, std::span<const WorkerOutput> worker_outputs) {
  const Origin& arrival = *taint->origin;
  if (!arrival.masks.empty() && !worker_outputs.empty())
    return with_masks_traced(taint, worker_outputs);
  const auto sources = arrival.arrived ? sources_of(arrival, worker_outputs) : std::vector<Taint>();
  if (sources.empty()) return taint;
  if (const auto& in_worker = sources.front()->origin->arrived) {
    if (const Taint own = among_held(*in_worker, arrival.held)) {
      TaintPath path = *extended(own, arrival.call, /*changes_kind=*/false);
      path.met_parameter = true;  // a data set is no metric
      return std::make_shared<TaintPath>(std::move(path));
    }
  }
  TaintPath joined = *sources.front();
  joined.is_in_doubt = true;
  joined.shares.clear();
  for (const Taint& other : std::span(sources).subspan(1)) joined.shares.push_back({other});
  Origin origin = *joined.origin;
  Call whole = *origin.whole_call;
  // A worker counts no steps, so the origin gets the one that used its values.
  for (Call* call : {&origin.call, &whole}) {
    call->where.step = arrival.call.where.step;
    call->where.counting = arrival.call.where.counting;
    call->thread.rank = arrival.call.thread.rank;
  }
  origin.whole_call = std::make_shared<Call>(std::move(whole));
  origin.is_in_worker = true;
  origin.is_metric = false;
  origin.next_collective = arrival.next_collective;
  joined.origin = std::make_shared<Origin>(std::move(origin));
  joined.hops = {{arrival.call.op, arrival.call.where}};
  joined.hops_left_out = 0;
  return std::make_shared<TaintPath>(std::move(joined));
}

void post_worker_output(const WorkerOutput& worker_output) {
  const Origin& origin = *worker_output.taint->origin;
  ByteWriter out;
  recording::encode_stats(out, {.summary = worker_output.summary});
  out.signed_number(worker_output.time_ns);
  out.number(static_cast<uint64_t>(origin.kind));
  write_call(out, origin.call);
  out.number(origin.outermost ? 1 : 0);
  if (origin.outermost) write_call(out, *origin.outermost);
  out.number(origin.times_before);
  out.text(origin.tensor_text);
  out.text(origin.cause);
  out.number(origin.arrived ? origin.arrived->storage : 0);
  if (origin.arrived) recording::encode_stats(out, origin.arrived->stats);
  size_t inputs = 0;
  for (const Value& input : origin.whole_call->arguments) {
    if (input.kind == Value::Kind::Tensor && ++inputs <= kMostPostedInputs) write_input(out, input);
  }
  mailbox::post(mailbox::Topic::WorkerOutput, out.view());
}

std::vector<WorkerOutput> posted_worker_outputs() {
  std::vector<WorkerOutput> worker_outputs;
  for (const std::string& message : mailbox::read(mailbox::Topic::WorkerOutput))
    worker_outputs.push_back(read_worker_output(ByteReader(message)));
  return worker_outputs;
}

}  // namespace simple_trace::rules::nan
