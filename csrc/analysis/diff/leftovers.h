#pragma once

#include "analysis/diff/comparison.h"
#include "analysis/diff/similarity.h"

// A tensor that is alive when tracing ends is a result, because the program may do anything with
// it.
namespace simple_trace::analysis::diff {

// Keeps the differences that `own` carries from counting as healed.
void hold_open(const Leftovers& own, const Leftovers& other, Tolerance tolerance);

// The first call that only this run made, and that changed a result which the other run has kept as
// it was. No later pair need have seen that.
const Change* first_lasting_change(const Leftovers& own, const Leftovers& other,
                                   Tolerance tolerance);

}  // namespace simple_trace::analysis::diff
