#include "session/thread_names.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <mutex>

#include "base/process.h"
#include "base/text.h"
#include "session/hooks.h"
#include "session/thread_state.h"

namespace simple_trace {
namespace {

constexpr size_t kMaxNameLength = 40;

// It can be typed in SIMPLE_TRACE and in a shell without quotes. Python ends a thread's name with
// its target in brackets.
std::string tidied(std::string_view given) {
  std::string name = lowercase(prefix(given.substr(0, given.find(" (")), kMaxNameLength));
  const auto is_awkward = [](unsigned char letter) {
    return letter < 0x80 && std::isalnum(letter) == 0 && letter != '_';
  };
  std::ranges::replace_if(name, is_awkward, '-');
  return name;
}

std::string native_name() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return name.data();
}

// Threads that share a name are numbered in the order of their first ops.
Symbol numbered(const std::string& name) {
  const std::lock_guard lock(process::mutex());
  auto& counts = process::per_process([] { return std::map<uint32_t, uint64_t>(); });
  const Symbol first = Symbol::from_program(Symbol::Kind::Thread, name + ':');
  const uint64_t count = ++counts[first.id()];
  if (count == 1) return first;
  return Symbol::from_program(Symbol::Kind::Thread, name + '.' + std::to_string(count) + ':');
}

// It remembers Python's name for the threads that cannot ask for it.
std::string name_of_worker(const std::string& from_python) {
  const std::lock_guard lock(process::mutex());
  std::string& name = process::per_process([] { return std::string(); });
  if (!from_python.empty()) name = tidied(from_python);
  return name.empty() ? "fork-" + process::fork_numbers() : name;
}

// `own_part` keeps the number that the thread has been given.
Symbol name_of_thread(Symbol& own_part) {
  const bool is_main = process::tid() == process::pid();
  const bool is_worker = process::is_helper();
  if (!is_worker && (is_main || !own_part.empty())) return is_main ? Symbol() : own_part;
  const PythonHooks* hooks = python_hooks;
  const PythonNames python = hooks != nullptr ? hooks->python_names() : PythonNames{};
  if (!is_main && own_part.empty())
    own_part = numbered(tidied(python.thread.empty() ? native_name() : python.thread));
  if (!is_worker) return own_part;
  return Symbol::from_program(
      Symbol::Kind::Thread,
      name_of_worker(python.process) + '/' + std::string(is_main ? "" : own_part.text()));
}

}  // namespace

ThreadId named_thread() {
  ThreadState* thread = ThreadState::current();
  return {process::pid(), process::tid(), process::rank(),
          thread != nullptr ? name_of_thread(thread->own_name) : Symbol()};
}

}  // namespace simple_trace
