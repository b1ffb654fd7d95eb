#pragma once

#include "diff/similarity.h"

// The rule of the verdict: only an agreeing successor excuses a difference.
namespace simple_trace::diff {

// What it shows about a call's input that the call's result agrees with the other run, from the
// least to the most.
enum class Proof : uint8_t {
  Nothing,   // as with an argmax, a loss, or NaN
  Partial,   // it pools or dilutes the input, so it excuses only rounding or another layout
  Deferred,  // as with a test of integers: a later tensor of real numbers must decide
  Complete,
};

Proof proof_by(const Node& node, const TensorState& input);
// Whether the result sums up several numbers of that input, as a mean or a pooling does.
bool reduces(const Node& node, const TensorState& input);
// A part of a tensor can miss by chance a difference that is spread over all of it, or that is in
// the last bits of a few numbers. To show that it lies elsewhere, the part must be much closer.
bool may_miss_difference(const Node& node, const TensorState& input);

// Whether a relative distance within the tolerance means that the values agree in detail. It does
// not if their norm consists of a mask, or of an offset such as that of log-probabilities.
bool is_telling(const TensorState& state, double distance, Tolerance tolerance);
// For two values that the tolerance accepts.
bool agree_in_detail(const TensorState& a, const TensorState& b, Tolerance tolerance);

}  // namespace simple_trace::diff
