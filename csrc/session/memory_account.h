#pragma once

#include <memory>

namespace simple_trace {

// Where the capture layer keeps its table of living storages. Use it under process::mutex().
struct MemoryAccount {
  std::shared_ptr<void> living_storages;
};

}  // namespace simple_trace
