#pragma once

#include <optional>
#include <vector>

#include "event/call.h"

// Which of a call's arguments flow into its results.
namespace simple_trace::analysis {

// A tensor whose storage is known.
bool is_followed(const Value& value);
bool is_read(const Call& call, const Value& argument);

// The storages among a call's arguments, of which a foreach op may have thousands.
class ArgumentStorages {
 public:
  explicit ArgumentStorages(const Call& call);
  [[nodiscard]] bool contains(uint64_t storage) const;

 private:
  const Call& call_;
  std::vector<uint64_t> sorted_;  // if there are many
};

// The arguments that went into a result. A foreach or fused op treats its lists item by item.
std::vector<const Value*> inputs_of(const Call& call, size_t result);
// For such an op, the call as it would be for that result alone, whose position is then 1.
std::optional<Call> item_of(const Call& call, size_t result);

}  // namespace simple_trace::analysis
