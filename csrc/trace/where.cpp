#include "trace/where.h"

#include <map>
#include <mutex>
#include <tuple>

#include "trace/process.h"

namespace simple_trace {

const Site& Site::intern(const Site& fields) {
  const std::tuple key{fields.module.id(), fields.file.id(), fields.line, fields.caller_file.id(),
                       fields.caller_line};
  const std::lock_guard lock(process::mutex());
  static auto& sites = *new std::map<std::remove_const_t<decltype(key)>, Site>;
  const auto [at, added] = sites.try_emplace(key, fields);
  if (added) at->second.id = static_cast<uint32_t>(sites.size());
  return at->second;
}

}  // namespace simple_trace
