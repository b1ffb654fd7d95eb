#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/util/flat_hash_map.h>

#include <vector>

#include "dispatch/describe.h"
#include "dispatch/frame.h"

namespace simple_trace::dispatch {

// Reads the inputs whose values no op of this thread has shown: weights, data from numpy, and what
// a collective wrote. The analyses need them to tell a value that arrived from one that was
// computed.
class InputFigures {
 public:
  void fill(Frame& frame, const std::vector<DescribedTensor>& arguments, values::Wanted wanted);
  void note_results(const Frame& frame, const std::vector<DescribedTensor>& results);

 private:
  void remember(const at::Tensor& tensor);

  uint64_t session_ = 0;
  // The weak reference frees the data as usual, but keeps another storage from taking the address.
  ska::flat_hash_map<uint64_t, c10::weak_intrusive_ptr<c10::StorageImpl>> shown_;
  size_t sweep_at_ = 0;
};

}  // namespace simple_trace::dispatch
