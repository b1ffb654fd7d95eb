#pragma once

#include <torch/csrc/jit/frontend/source_range.h>

#include <map>
#include <memory>
#include <string>
#include <tuple>

#include "event/where.h"

namespace simple_trace::capture {

// The class of the module whose method the interpreter began with, if there is one.
Symbol running_script_class();

// Finds the module and the source line of one thread's ops in TorchScript's interpreter.
class ScriptPlaces {
 public:
  // `entry` is the place from which the interpreter was called.
  const Site& current(const Site& entry, Symbol outermost_class);

 private:
  struct Line {
    Symbol file{};  // empty if it is in torch's own code
    int32_t number = 0;
    Symbol text{};
    std::weak_ptr<torch::jit::Source> source{};  // another may have taken its address
  };

  static Line read_line(const torch::jit::SourceRange& range);
  const Line& line_of(const torch::jit::SourceRange& range);

  std::map<std::pair<const torch::jit::Source*, size_t>, Line> lines_;
  std::map<std::tuple<uint32_t, uint32_t, int32_t, uint32_t, std::string>, const Site*> sites_;
};

}  // namespace simple_trace::capture
