#include "analysis/nan/clues.h"

#include "evidence/offers.h"

namespace simple_trace::analysis {
namespace {

// Once a run has blown up, a foreach op may be an origin for every parameter.
constexpr size_t kMostKeptForOneCall = 4;

std::string_view why_no_replay(const Origin& origin) {
  if (origin.written_after) return "code outside the dispatcher wrote the values";
  if (origin.kind == Origin::Kind::Received)
    return "the values came from another rank, through a collective";
  if (origin.kind == Origin::Kind::Uninitialised) return "the values were in uninitialised memory";
  // A deliberate origin has a cause only if an op put the values in.
  const bool was_made = origin.kind == Origin::Kind::Computed || !origin.cause.empty();
  return was_made ? "" : "the values came in with the data, and no op computed them";
}

}  // namespace

void ClueKeeper::began(const Call& call) {
  for (Waiting& waiting : waiting_) {
    if (!waiting.seen_in) waiting.seen_in = CallId::of(call);
  }
}

void ClueKeeper::ended(const Call& call) {
  if (waiting_.empty()) [[likely]]
    return;
  began(call);
  using Kind = Evidence::Claim::Kind;
  Clue clue;
  size_t kept = 0;
  bool is_of_whole_call = false;
  std::erase_if(waiting_, [&](const Waiting& waiting) {
    if (waiting.seen_in != CallId::of(call)) return false;
    Origin& origin = *waiting.origin;
    const bool is_deliberate = origin.kind == Origin::Kind::Deliberate;
    if (!is_of_whole_call) {
      clue = ++kept > kMostKeptForOneCall
                 ? Clue{call.op, CallId::of(call)}
                 : evidence_.keep(call,
                                  {is_deliberate ? Kind::Deliberate : Kind::Origin, origin.item});
      is_of_whole_call = !origin.item && !is_deliberate;
    }
    origin.clue = clue;
    return true;
  });
}

DumpRequest dump_request_for(const Origin& origin) {
  DumpRequest request{.clue = origin.clue,
                      .why_no_replay = std::string(why_no_replay(origin)),
                      .non_finite = origin.has_nan() ? "nan" : "inf"};
  if (request.clue.op == nullptr) request.clue = {origin.call.op, CallId::of(origin.call)};
  if (origin.is_in_worker) request.offered = evidence::offered_for(request.clue.call);
  return request;
}

}  // namespace simple_trace::analysis
