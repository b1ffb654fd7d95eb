#include "event/where.h"

#include <map>
#include <mutex>
#include <tuple>

#include "base/coverage.h"
#include "base/leaked_singleton.h"
#include "base/process.h"

namespace simple_trace {
namespace {

constexpr size_t kMostSitesFromProgram = 500'000;

// Null if it is new and `may_add` is false. Call it under process::mutex().
std::pair<const Site*, bool> find_or_add(const Site& fields, bool may_add) {
  const std::tuple key{fields.module.id(),      fields.file.id(),   fields.line,
                       fields.caller_file.id(), fields.caller_line, fields.text.id(),
                       fields.caller_text.id()};
  using Sites = std::map<std::remove_const_t<decltype(key)>, Site>;
  Sites& sites = leaked_singleton([] { return Sites(); });
  if (!may_add && !sites.contains(key)) return {nullptr, false};
  const auto [at, added] = sites.try_emplace(key, fields);
  if (added) at->second.id = static_cast<uint32_t>(sites.size());
  return {&at->second, added};
}

}  // namespace

const Site& Site::intern(const Site& fields) {
  const std::lock_guard lock(process::mutex());
  return *find_or_add(fields, true).first;
}

const Site& Site::from_program(const Site& fields) {
  const std::lock_guard lock(process::mutex());
  static size_t count = 0;
  const auto [site, added] = find_or_add(fields, count < kMostSitesFromProgram);
  count += added ? 1 : 0;
  if (site != nullptr) return *site;
  lose_in_process(
      "the program has more locations than the tracer keeps; the rest have no module or line");
  // It needs a caller, because an op without one counts as run by a library's own thread.
  const Symbol placeholder("(too many places)");
  return intern({.module = {}, .file = placeholder, .caller_file = placeholder});
}

}  // namespace simple_trace
