#include "event/call.h"

#include <map>
#include <mutex>
#include <tuple>

namespace simple_trace {

const Op& Op::intern(Symbol name, Symbol kernel, uint16_t traits) {
  const std::lock_guard lock(process::mutex());
  static auto& ops = *new std::map<std::tuple<uint32_t, uint32_t, uint16_t>, Op>;
  const Op op{name, kernel, traits, static_cast<uint32_t>(ops.size())};
  return ops.try_emplace({name.id(), kernel.id(), traits}, op).first->second;
}

}  // namespace simple_trace
