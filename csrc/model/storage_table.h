#pragma once

#include <unordered_map>

#include "model/operands.h"

namespace simple_trace::model {

// What an analysis knows about each storage of one process. A storage's number comes from its
// address, so a new storage may get the number of a freed one, and this table tells the two apart.
// `State::renew()` forgets what was known about the freed one.
template <class State>
class StorageTable {
 public:
  // Give it every call, whoever owns it, before looking up that call's tensors.
  void begin(const Call& call) { renew(call.arguments); }
  void end(const Call& call) {
    renew(call.results);
    for (const uint64_t freed : call.freed) states_.erase(freed);
  }

  // Nothing is remembered about a tensor whose storage is unknown.
  State& operator[](const TensorInfo& tensor) {
    return tensor.storage != 0 ? states_[tensor.storage] : unknown_ = {};
  }
  [[nodiscard]] const State* find(const TensorInfo& tensor) const {
    const auto found = states_.find(tensor.storage);
    return found != states_.end() ? &found->second : nullptr;
  }
  // By storage number. Each analysis bounds its memory by dropping what it can best do without.
  std::unordered_map<uint64_t, State>& all() { return states_; }

 private:
  void renew(const Values& values) {
    for (const Value& value : values) {
      if (!has_storage(value) || !value.tensor.is_new) continue;
      if (const auto found = states_.find(value.tensor.storage); found != states_.end())
        found->second.renew();
    }
  }

  std::unordered_map<uint64_t, State> states_;
  State unknown_;
};

}  // namespace simple_trace::model
