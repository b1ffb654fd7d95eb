#include "base/console.h"

#include <fcntl.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/leaked_singleton.h"

namespace simple_trace {
namespace {

// A descriptor that was inherited or made by dup2() does not have the close-on-exec flag.
bool may_be_redirection(Console console) {
  return fcntl(static_cast<int>(console), F_GETFD) == 0;
}

uint64_t identity_behind(Console console) {
  return target_of(static_cast<int>(console)).identity;
}

struct KnownConsole {
  explicit KnownConsole(Console console)
      : at_start(may_be_redirection(console) ? identity_behind(console) : 0),
        trusted(at_start),
        was_closed(at_start == 0) {}

  const uint64_t at_start;
  std::atomic<uint64_t> trusted;
  std::atomic<bool> was_closed;
};

KnownConsole& known(Console console) {
  auto& both = leaked_singleton(
      [] { return std::array{KnownConsole(Console::Out), KnownConsole(Console::Err)}; });
  return both[console == Console::Out ? 0 : 1];
}
[[maybe_unused]] const KnownConsole& noted_on_loading = known(Console::Out);

// Whether another descriptor refers to the same file. That suggests dup2(), which leaves its source
// open, rather than a file that merely got the free number.
bool is_open_twice(Console console, uint64_t identity) {
  std::error_code error;
  const std::string own_number = std::to_string(static_cast<int>(console));
  return std::ranges::any_of(std::filesystem::directory_iterator("/proc/self/fd", error),
                             [&](const std::filesystem::path& entry) {
                               return entry.filename() != own_number &&
                                      identity_of(entry) == identity;
                             });
}

}  // namespace

std::atomic<const PythonConsole*> python_console{nullptr};

std::optional<Target> console_target(Console console) {
  KnownConsole& state = known(console);
  const Target target = target_of(static_cast<int>(console));
  const uint64_t identity = target.identity;
  if (identity == 0) {
    state.was_closed = true;
    return std::nullopt;
  }
  if (identity == state.trusted) [[likely]]
    return target;
  const bool is_redirection = may_be_redirection(console) &&
                              (identity == state.at_start || identity == identity_of("/dev/null") ||
                               is_open_twice(console, identity));
  if (!is_redirection) return std::nullopt;
  state.trusted = identity;
  return target;
}

void trust_console(Console console) {
  known(console).trusted = identity_behind(console);
}

void trust_redirection(Console console) {
  if (may_be_redirection(console) && !known(console).was_closed) trust_console(console);
}

}  // namespace simple_trace
