#pragma once

#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "recording/reader.h"

namespace simple_trace::recording {

struct WholeCall {
  Call call;
  bool returned = false;
  int64_t end_ns = 0;  // its last sign of life, if it is untimed or never returned
};

// A recording's calls, each with its outcome, in the order they began. To bound memory, a call that
// stays open while very many later ones end is overtaken by them.
class CallsInOrder {
 public:
  explicit CallsInOrder(Reader& reader) : reader_(reader) {}

  std::optional<WholeCall> next();

 private:
  Reader& reader_;
  uint64_t begun_ = 0;
  std::unordered_map<uint32_t, std::vector<uint64_t>> open_by_stream_;
  std::map<uint64_t, WholeCall> ended_;
  size_t held_values_ = 0;
};

}  // namespace simple_trace::recording
