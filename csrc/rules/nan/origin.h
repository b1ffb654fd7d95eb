#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "event/call.h"
#include "event/dump_store.h"
#include "model/run.h"

// What the search for NaN and Inf knows about where they come from.
namespace simple_trace::rules::nan {

enum NonFinite : uint8_t { kNan, kPosInf, kNegInf, kNonFiniteKinds };

inline std::array<int64_t, kNonFiniteKinds> counts_of(const stats::Summary& summary) {
  return {summary.nan, summary.posinf, summary.neginf};
}

// 0 if it is unknown.
inline int64_t count_in(const std::optional<stats::Summary>& summary, size_t kind) {
  return summary && !summary->uncounted ? counts_of(*summary)[kind] : 0;
}

inline bool may_hold(const stats::Summary& summary, size_t kind) {
  return counts_of(summary)[kind] > 0 || (summary.uncounted && summary.nan > 0);
}

using model::CollectiveId;

struct StepNorm {
  int64_t step;
  double norm;
};

struct TaintPath;
using Taint = std::shared_ptr<const TaintPath>;

struct TaintedStorage {
  uint64_t storage;
  std::optional<stats::Summary> summary;
  Taint taint;
};

// The op that made some non-finite values, or at which they were first seen.
struct Origin {
  enum class Kind : uint8_t { Computed, Input, Received, Uninitialised, Deliberate };

  Kind kind = Kind::Computed;
  Call call;  // without its values
  // The call with its values. Of long lists, it has only the items that concern this origin.
  std::shared_ptr<const Call> whole_call;
  std::optional<Call> outermost;  // what the program called, if that is another op
  std::string tensor_text;        // the tensor that holds the values, as text
  std::string cause;              // empty unless the statistics prove one
  std::vector<StepNorm> growth;   // this op's results in the steps before, if they grew
  bool overflow = false;
  bool is_exact = false;            // an Inf from the log of 0 or a division by 0
  bool seen_arriving = true;        // false for an input that was already there when tracing began
  bool may_be_forgotten = false;    // the search had lost track of some storages by then
  bool may_be_from_sparse = false;  // the op had a sparse input that has no statistics
  // For values that were written without an op, the last op at which the tensor did not have them.
  std::optional<Call> written_after;
  std::optional<Call> replay;  // of a graph, since the tensor was last seen
  // The values may be left over from an allocation, or code outside the dispatcher may have written
  // them.
  bool ambiguous = false;
  bool is_past_last_offset = false;  // see Fact::StopsAtLastOffset
  bool is_in_worker = false;         // of the process to which it did harm
  bool is_metric = false;            // 0/0 or the mean of nothing, computed outside any model
  bool is_ignored = false;           // by `ignore=`
  bool is_familiar = false;  // its line has been an origin in an earlier step, and did no harm
  // What has become of its values: see Responses.
  mutable bool was_tested = false;
  mutable bool was_dropped = false;
  mutable bool was_in_gradient = false;  // of a parameter
  mutable bool has_reached_loss = false;
  bool is_in_trimmed = false;  // `keep` has dropped the start of its recording
  std::filesystem::path recording;
  double elements = 0;                // of its tensor
  std::vector<Taint> masks;           // of the Inf from which it made a NaN
  std::optional<TensorInfo> arrived;  // for an input that no op was seen to bring in
  // For such an input, the tensors with NaN or Inf that the process had then. It may be one of
  // those, come back from a worker.
  std::vector<TaintedStorage> held;
  uint64_t times_before = 0;  // that its line was an origin
  uint64_t serial = 0;
  CollectiveId
      next_collective;  // places it among other ranks' origins; for Received, the one it came by
  std::optional<Item> item;  // of a foreach op
  DumpHandle handle;         // with `dump=`, to the call at which the values were first seen

  [[nodiscard]] bool lies_before_start() const { return is_in_trimmed && !seen_arriving; }
  [[nodiscard]] bool has_nan() const { return tensor_text.find(" nan") != std::string::npos; }
};

// Equal for the origins that one op makes at one source line.
using SiteKey = std::tuple<uint32_t, uint32_t, int32_t, Phase>;
SiteKey key_of(const Origin& origin);

// Where in a contiguous storage a view lies, in elements.
struct Region {
  int64_t offset = 0;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;

  bool operator==(const Region&) const = default;
};

// One origin's part in a storage whose values have several.
struct Share {
  Taint taint;
  int64_t count = 0;               // of its values, or 0 if that is unknown
  std::optional<Region> region{};  // which holds them all, and none of the others'
};

// The path that some values have taken from their origin. A Taint attaches one to a storage.
struct TaintPath {
  struct Hop {
    const Op* op;
    Where where;
  };
  static constexpr size_t kFirstHops = 2;
  static constexpr size_t kMaxHops = 4;

  std::shared_ptr<const Origin> origin;
  std::vector<Hop> hops{};  // one for each line passed: the first few and the last few
  uint64_t hops_left_out = 0;
  bool changed_kind = false;
  bool passed_backward = false;
  bool passed_arithmetic = false;  // and so was not only copied or picked out
  bool met_parameter = false;      // known only for a metric
  // If the values have several origins: all of them, of which the members above repeat the
  // likeliest.
  std::vector<Share> shares{};
  bool is_in_doubt = false;   // some of the values were dropped, and nothing shows whose
  bool is_ambiguous = false;  // other calls at the origin's line may have made some or all of them
};

// Visits the taint of each of its origins. It may be null.
template <class Visit>
void for_each_share(const Taint& taint, const Visit& visit) {
  if (!taint) return;
  if (taint->shares.empty()) return visit(taint);
  for (const Share& share : taint->shares) visit(share.taint);
}

// Returns the one that is likelier to be a fault: not ignored, then not deliberate, then not
// uninitialised, then older.
Taint better(const Taint& a, const Taint& b);
// The taint for values that have passed through `call`.
Taint extended(const Taint& taint, const Call& call, bool changes_kind);

// Why a correct program could look the same.
enum class Doubt : uint8_t {
  None,
  Tested,
  Dropped,
  Trial,
  UndefinedMetric,
  OwnData,
  Unwritten,
  Placeholder,
  Limit,
  Threshold,
  UnusedResult,
  HighLossScale,
};

// An origin that did harm.
struct Harm {
  Taint path;
  std::string what;  // "reaches the loss that backward() starts from"; empty if none was awaited
  Call at;
  bool is_read = false;
  Doubt doubt = Doubt::None;
  Symbol parameter{};  // that it has reached
  bool reaches_loss = false;
  bool is_repeat = false;  // its origin has been reported, but only for being read

  [[nodiscard]] bool is_certain() const { return doubt == Doubt::None; }
};

// Whether they are, or may be, the values of a metric that is undefined.
bool may_be_metric(const TaintPath& path);

// The newest origin at each line of the forward pass. A checkpoint that computes the same values
// again is not a second origin.
class ForwardOrigins {
 public:
  void add(const Taint& taint);
  // Null if the forward pass made nothing there.
  [[nodiscard]] Taint repeated_by(const Call& recomputation) const;

 private:
  using Key = std::tuple<uint32_t, uint32_t, int32_t, uint32_t>;
  static Key key_for(const Call& call, Symbol module);

  std::map<Key, Taint> by_line_;
};

// The largest norm that each op of the program gave in each of its last few steps.
class NormHistory {
 public:
  void add(const Call& call, double norm);
  // The steps before the call's own, if the norm grew over them.
  [[nodiscard]] std::vector<StepNorm> growth_before(const Call& call) const;

 private:
  static constexpr size_t kSteps = 7;
  struct Recent {
    std::array<StepNorm, kSteps> norms{};
    size_t count = 0;
  };

  std::unordered_map<uint64_t, Recent> by_site_;
};

}  // namespace simple_trace::rules::nan
