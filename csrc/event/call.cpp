#include "event/call.h"

#include <map>
#include <mutex>

#include "base/leaked_singleton.h"

namespace simple_trace {

const Op& Op::intern(Symbol name, Symbol kernel, uint16_t traits) {
  const std::lock_guard lock(process::mutex());
  auto& ops =
      leaked_singleton([] { return std::map<std::tuple<uint32_t, uint32_t, uint16_t>, Op>(); });
  const auto id = static_cast<uint32_t>(ops.size());
  const auto [at, is_new] = ops.try_emplace({name.id(), kernel.id(), traits});
  if (is_new) at->second = {name, kernel, traits, id, Facts::of(name.text())};
  return at->second;
}

}  // namespace simple_trace
