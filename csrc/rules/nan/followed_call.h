#pragma once

#include "event/call.h"

namespace simple_trace::rules::nan {

inline bool is_sparse(const TensorInfo& tensor) {
  return !tensor.form.empty() && tensor.form.text().starts_with("sparse");
}

// The call with its tensors in the form in which the search follows them. It uses `copy` if any
// must change.
// - The touched elements of a large tensor are like a view of them. Their summary stays marked as
//   partial, so that no report gives it as that of the whole tensor.
// - A sparse tensor has no storage, so all those of one dtype and size share a stand-in. It has the
//   taints of the latest that was not known to be finite.
const Call& as_followed(const Call& call, Call& copy);

}  // namespace simple_trace::rules::nan
