#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "dump/offers.h"
#include "model/operands.h"
#include "rules/nan/cause.h"
#include "rules/nan/taint_tracker.h"

namespace simple_trace::rules::nan {

// With `dump=`, has the tensors of each origin kept, in case it goes on to do harm.
class OriginDumps {
 public:
  explicit OriginDumps(DumpStore& dump_store) : dump_store_(dump_store) {}

  void note_origin(const std::shared_ptr<Origin>& origin) { waiting_.push_back({{}, origin}); }
  // Call these after the search has seen the call.
  void began(const Call& call, const TaintTracker& tracker) {
    place_new_origins(call);
    const auto is_written = [](const Value& value) {
      return model::has_storage(value) && value.tensor.written;
    };
    if (has_known_bound(*call.op) && std::ranges::any_of(call.arguments, is_written))
      dump_store_.take_forecast(call, [&] { return forecast_for(call, tracker); });
  }

  void ended(const Call& call) {
    if (waiting_.empty()) [[likely]]
      return;
    place_new_origins(call);
    using Kind = DumpStore::Reason::Kind;
    DumpHandle handle;
    size_t kept = 0;
    bool is_of_whole_call = false;
    std::erase_if(waiting_, [&](const Waiting& waiting) {
      if (waiting.seen_in != CallId::of(call)) return false;
      Origin& origin = *waiting.origin;
      const bool is_deliberate = origin.kind == Origin::Kind::Deliberate;
      if (!is_of_whole_call) {
        handle = ++kept > kMostKeptForOneCall
                     ? DumpHandle{call.op, CallId::of(call)}
                     : dump_store_.keep(
                           call, {is_deliberate ? Kind::Deliberate : Kind::Origin, origin.item});
        is_of_whole_call = !origin.item && !is_deliberate;
      }
      origin.handle = handle;
      return true;
    });
  }

 private:
  // Once a run has diverged, a foreach op may be an origin for every parameter.
  static constexpr size_t kMostKeptForOneCall = 4;

  struct Waiting {
    std::optional<CallId> seen_in;
    std::shared_ptr<Origin> origin;
  };

  void place_new_origins(const Call& call) {
    for (Waiting& waiting : waiting_) {
      if (!waiting.seen_in) waiting.seen_in = CallId::of(call);
    }
  }

  DumpStore::Forecast forecast_for(const Call& call, const TaintTracker& tracker) {
    using enum DumpStore::Forecast;
    const Value& first = call.arguments[0];
    const bool is_by_item = call.op->has(Fact::ByItem) && first.kind == Value::Kind::List;
    const int64_t count = is_by_item ? first.integer : 1;
    for (int64_t index = 0; index < count; ++index) {
      if (is_by_item) {
        model::select_item(call, {index, count}, item_);
      } else {
        item_.arguments = call.arguments;
      }
      std::vector<const Value*> inputs;
      const TensorInfo* target = nullptr;
      for (Value& argument : item_.arguments) {
        TensorInfo& tensor = argument.tensor;
        if (argument.kind == Value::Kind::Tensor) {
          if (tensor.written) target = &tensor;
          if (!model::is_input(call, argument)) continue;
          if (!tensor.stats.summary) tensor.stats.summary = tracker.summary_of_storage(tensor);
          // A healthy run adds masks in place all the time.
          if (!tensor.stats.summary || !tensor.stats.summary->all_finite()) return Unknown;
        }
        if (argument.kind != Value::Kind::List) inputs.push_back(&argument);
      }
      if (target == nullptr || fills_in_non_finite(*call.op, inputs)) return Unknown;
      if (!must_stay_finite(*call.op, inputs, *target)) return MayNotStayFinite;
    }
    return StaysFinite;
  }

  DumpStore& dump_store_;
  Call item_;  // reused
  std::vector<Waiting> waiting_;
};

inline std::string_view why_no_replay(const Origin& origin) {
  if (origin.written_after) return "code outside the dispatcher wrote the values";
  if (origin.kind == Origin::Kind::Received)
    return "the values came from another rank, through a collective";
  if (origin.kind == Origin::Kind::Uninitialised) return "the values were in uninitialised memory";
  // A deliberate origin has a cause only if an op put the values in.
  const bool was_made = origin.kind == Origin::Kind::Computed || !origin.cause.empty();
  return was_made ? "" : "the values came in with the data, and no op computed them";
}

inline DumpRequest dump_request_for(const TaintPath& path) {
  const Origin& origin = *path.origin;
  DumpRequest request{.handle = origin.handle,
                      .why_no_replay = std::string(why_no_replay(origin)),
                      .non_finite = origin.has_nan() ? "nan" : "inf"};
  if (request.handle.op == nullptr) request.handle = {origin.call.op, CallId::of(origin.call)};
  if (origin.is_in_worker) request.files = dump::offered_for(request.handle.call);
  if (path.is_ambiguous) {
    request.doubt =
        "other calls at this line made such values too, and the statistics cannot tell "
        "whose did the harm; this is the earliest";
  }
  return request;
}

}  // namespace simple_trace::rules::nan
