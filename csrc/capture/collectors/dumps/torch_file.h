#pragma once

#include <memory>
#include <string>

#include "capture/collectors/dumps/tensor_snapshot.h"

namespace simple_trace::capture {

// The snapshot as a file that torch.load() reads with weights_only=True. Its tensors are on the
// CPU, or on the meta device if their values are lost.
DumpFiles::File torch_file(std::string name, std::shared_ptr<const TensorSnapshot> snapshot);

}  // namespace simple_trace::capture
