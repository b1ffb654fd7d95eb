#include "rules/registry.h"

namespace simple_trace::rules {

// clang-format off
// Declares a rule where it is listed, so that it needs no header.
#define RULE(info) [] { extern const RuleInfo info; return &(info); }()

// Findings are shown in this order, and the rules of causes come before those of their symptoms.
constexpr const RuleInfo* kRules[] = {
    RULE(kNanRule),
    RULE(kCollective),
    RULE(kHang),
    RULE(kError),
    RULE(kBroadcast),
    RULE(kDoubleActivation),
    RULE(kLossDomain),
    RULE(kWrongAxis),
    RULE(kNextToken),
    RULE(kEndToken),
    RULE(kMissingEval),
    RULE(kMissingTrain),
    RULE(kRunningStats),
    RULE(kRandomWeights),
    RULE(kEqualUnits),
    RULE(kUnusedResult),
    RULE(kRecomputeDiffers),
    RULE(kRepeatedData),
    RULE(kEarlyClipping),
    RULE(kValueScale),
    RULE(kNoGradient),
    RULE(kNotUpdated),
    RULE(kUpdateLost),
    RULE(kStaleGradient),
    RULE(kIdleTerm),
    RULE(kLearningRate),
    RULE(kSpike),
    RULE(kDeadLayer),
    RULE(kEmptyStep),
    RULE(kNoActivation),
    RULE(kLeak),
    RULE(kRanksDiffer),
};
// clang-format on
constexpr const RuleInfo* kNanAlone[] = {RULE(kNanRule)};
constexpr const RuleInfo* kMemoryAlone[] = {RULE(kMemory)};

constexpr Analysis kCheck{kRules, {.training = true, .memory = true, .collectives = true}};

// Views and composites make no values, and are most of the calls.
bool matters_to_nan_search(const Op& op) {
  return !op.is(Op::kView | Op::kDelegates) || op.is(Op::kExamines | Op::kBringsData) ||
         op.has(Fact::TestsFiniteness, Fact::ReplacesData);
}

constexpr Analysis kNanSearch{.rules = kNanAlone, .reads_values_of = matters_to_nan_search};

constexpr Analysis kMemoryReport{
    .rules = kMemoryAlone, .parts = {.memory = true}, .is_report = true};

}  // namespace simple_trace::rules
