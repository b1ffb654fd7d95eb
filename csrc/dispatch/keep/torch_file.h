#pragma once

#include <memory>
#include <string>

#include "dispatch/keep/picture.h"

namespace simple_trace::dispatch {

// The picture as a file that torch.load() reads with weights_only=True. Its tensors are on the CPU,
// or on the meta device if their values are lost.
Exhibit::File torch_file(std::string name, std::shared_ptr<const Picture> picture);

}  // namespace simple_trace::dispatch
