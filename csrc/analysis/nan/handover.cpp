#include "analysis/nan/handover.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/mailbox.h"
#include "recording/value_codec.h"

namespace simple_trace::analysis {
namespace {

using recording::ByteReader;
using recording::ByteWriter;

constexpr size_t kMostPostedInputs = 4;

bool is_close(double a, double b) {
  return (std::isnan(a) && std::isnan(b)) ||
         std::abs(a - b) <= 1e-5 * std::max(std::abs(a), std::abs(b));
}

bool are_same_values(const values::Summary& a, const values::Summary& b) {
  return counts_of(a) == counts_of(b) && is_close(a.min, b.min) && is_close(a.max, b.max) &&
         is_close(a.norm, b.norm);
}

bool may_be_part(const values::Summary& part, const values::Summary& whole) {
  return part.nan <= whole.nan && part.posinf <= whole.posinf && part.neginf <= whole.neginf &&
         !(part.min < whole.min) && !(part.max > whole.max) && part.norm <= whole.norm * (1 + 1e-5);
}

// The handovers from one line that the values may have come from.
struct Candidates {
  const Handover* earliest = nullptr;
  const Handover* latest = nullptr;

  void add(const Handover& handover) {
    if (earliest == nullptr || handover.time_ns < earliest->time_ns) earliest = &handover;
    if (latest == nullptr || latest->time_ns < handover.time_ns) latest = &handover;
  }
  // Workers run ahead of their parent, which takes their batches in order.
  [[nodiscard]] Taint likeliest() const {
    Trail trail = *earliest->taint;
    trail.has_twins |= CallId::of(trail.origin->call) != CallId::of(latest->taint->origin->call);
    return std::make_shared<Trail>(std::move(trail));
  }
};

// One taint for each line that the values may have come from, the likeliest first.
std::vector<Taint> sources_of(const Origin& arrival, std::span<const Handover> handovers) {
  const values::Summary& arrived = *arrival.arrived->figures.summary;
  using ByLine = std::map<std::pair<const Site*, const Op*>, Candidates>;
  ByLine same;
  ByLine containing;
  for (const Handover& handover : handovers) {
    const Call& call = handover.taint->origin->call;
    const bool is_other_ranks =
        call.thread.rank != arrival.call.thread.rank && call.thread.rank != process::kNoRank;
    if (is_other_ranks || call.thread.pid == arrival.call.thread.pid ||
        handover.time_ns > arrival.call.time_ns)
      continue;
    if (are_same_values(arrived, handover.summary)) same[{call.where.site, call.op}].add(handover);
    if (!arrival.arrived->fills_storage && may_be_part(arrived, handover.summary))
      containing[{call.where.site, call.op}].add(handover);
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
  recording::encode_figures(out, input.tensor.figures);
}

void read_input(ByteReader& in, Values& inputs) {
  TensorInfo& tensor = inputs.add(Value::Kind::Tensor, Symbol(in.text())).tensor;
  tensor.dtype = Symbol(in.text());
  tensor.device = Symbol(in.text());
  for (uint64_t rank = in.number(); rank > 0; --rank) tensor.shape.push_back(in.signed_number());
  tensor.figures = recording::decode_figures(in);
}

Handover read_handover(ByteReader in) {
  const values::Summary summary = recording::decode_figures(in).summary.value_or(values::Summary{});
  const int64_t time_ns = in.signed_number();
  Origin origin{.kind = static_cast<Origin::Kind>(in.number()), .call = read_call(in)};
  if (in.number() != 0) origin.outermost = read_call(in);
  origin.times_before = in.number();
  origin.tensor_text = in.text();
  origin.cause = in.text();
  if (const uint64_t storage = in.number(); storage != 0)
    origin.arrived = {.storage = storage, .figures = recording::decode_figures(in)};
  Call whole = origin.call;
  while (!in.empty()) read_input(in, whole.arguments);
  origin.whole_call = std::make_shared<Call>(std::move(whole));
  return {summary, time_ns,
          std::make_shared<Trail>(Trail{std::make_shared<Origin>(std::move(origin))})};
}

// A worker's own input may be the parent's data. After a fork it is even the same storage.
Taint among_held(const TensorInfo& in_worker, std::span<const Held> held) {
  const auto fits = [&](const Held& one) {
    return one.summary && in_worker.figures.summary &&
           may_be_part(*in_worker.figures.summary, *one.summary);
  };
  const auto same = std::ranges::find(held, in_worker.storage, &Held::storage);
  if (same != held.end() && (!same->summary || fits(*same))) return same->taint;
  return std::ranges::count_if(held, fits) == 1 ? std::ranges::find_if(held, fits)->taint : nullptr;
}

Taint with_masks_traced(const Taint& taint, std::span<const Handover> handovers) {
  Origin origin = *taint->origin;
  for (Taint& mask : origin.masks) mask = traced_to_worker(mask, handovers);
  Trail trail = *taint;
  trail.origin = std::make_shared<Origin>(std::move(origin));
  trail.shares.clear();
  return std::make_shared<Trail>(std::move(trail));
}

}  // namespace

Taint traced_to_worker(const Taint& taint, std::span<const Handover> handovers) {
  const Origin& arrival = *taint->origin;
  if (!arrival.masks.empty() && !handovers.empty()) return with_masks_traced(taint, handovers);
  const auto sources = arrival.arrived ? sources_of(arrival, handovers) : std::vector<Taint>();
  if (sources.empty()) return taint;
  if (const auto& in_worker = sources.front()->origin->arrived) {
    if (const Taint own = among_held(*in_worker, arrival.held)) {
      Trail trail = *extended(own, arrival.call, /*changes_kind=*/false);
      trail.met_parameter = true;  // a data set is no metric
      return std::make_shared<Trail>(std::move(trail));
    }
  }
  Trail joined = *sources.front();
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
  origin.next_exchange = arrival.next_exchange;
  joined.origin = std::make_shared<Origin>(std::move(origin));
  joined.hops = {{arrival.call.op, arrival.call.where}};
  joined.hops_left_out = 0;
  return std::make_shared<Trail>(std::move(joined));
}

void post_handover(const Handover& handover) {
  const Origin& origin = *handover.taint->origin;
  ByteWriter out;
  recording::encode_figures(out, {.summary = handover.summary});
  out.signed_number(handover.time_ns);
  out.number(static_cast<uint64_t>(origin.kind));
  write_call(out, origin.call);
  out.number(origin.outermost ? 1 : 0);
  if (origin.outermost) write_call(out, *origin.outermost);
  out.number(origin.times_before);
  out.text(origin.tensor_text);
  out.text(origin.cause);
  out.number(origin.arrived ? origin.arrived->storage : 0);
  if (origin.arrived) recording::encode_figures(out, origin.arrived->figures);
  size_t inputs = 0;
  for (const Value& input : origin.whole_call->arguments) {
    if (input.kind == Value::Kind::Tensor && ++inputs <= kMostPostedInputs) write_input(out, input);
  }
  mailbox::post(mailbox::Topic::Handover, out.view());
}

std::vector<Handover> posted_handovers() {
  std::vector<Handover> handovers;
  for (const std::string& message : mailbox::read(mailbox::Topic::Handover))
    handovers.push_back(read_handover(ByteReader(message)));
  return handovers;
}

}  // namespace simple_trace::analysis
