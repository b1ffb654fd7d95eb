#include "base/messages.h"

#include <spdlog/logger.h>

#include <atomic>
#include <set>
#include <utility>
#include <vector>

#include "base/escaping.h"
#include "base/leaked_singleton.h"
#include "base/line_writer.h"
#include "base/process.h"

namespace simple_trace {
namespace {

// Use it under process::mutex().
struct LaterMessages {
  std::set<std::string> known;
  std::vector<std::string> queued;
};
std::atomic<bool> any_queued{false};

}  // namespace

void report(std::string_view message) {
  try {
    auto writer = std::make_shared<LineWriter>(Console::Err, prints_to_descriptor(Console::Err));
    make_line_logger(std::move(writer), "%n: %v")->warn("{}", escaped_lines(message));
  } catch (const std::exception&) {
    return;  // there is nowhere left to say it
  }
}

void report_later(std::string message, std::string_view detail) {
  const std::lock_guard lock(process::mutex());
  auto& later = leaked_singleton<LaterMessages>();
  if (!later.known.insert(message).second) return;
  if (!detail.empty()) message.append(" (").append(detail).append(")");
  later.queued.push_back(std::move(message));
  any_queued = true;
}

void report_queued() {
  if (!any_queued.load(std::memory_order_relaxed)) [[likely]]
    return;
  std::unique_lock lock(process::mutex());
  any_queued = false;
  const auto queued = std::exchange(leaked_singleton<LaterMessages>().queued, {});
  lock.unlock();
  for (const std::string& message : queued) report(message);
}

void forget_reported() {
  const std::lock_guard lock(process::mutex());
  leaked_singleton<LaterMessages>().known.clear();
}

}  // namespace simple_trace
