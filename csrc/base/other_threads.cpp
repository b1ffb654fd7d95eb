#include "base/other_threads.h"

#include <unistd.h>

#include <filesystem>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/own_file.h"
#include "base/process.h"
#include "base/text.h"

namespace simple_trace {
namespace {

// Running, waiting for a processor, or in the kernel, as for a page fault.
bool is_busy(int64_t thread) {
  const std::string text = start_of("/proc/self/task/" + std::to_string(thread) + "/stat");
  // The state follows the thread's name, which is in brackets and may contain any character.
  const std::string_view fields = std::string_view(text).substr(text.rfind(')') + 1);
  return fields.starts_with(" R") || fields.starts_with(" D");
}

std::chrono::nanoseconds cpu_time_of(int64_t thread) {
  // pthread_getcpuclockid() makes Linux's id in this way, but it needs a pthread_t.
  const auto clock = static_cast<clockid_t>((~thread * 8) + 6);
  return std::chrono::nanoseconds(read_clock(clock));
}

}  // namespace

void let_busy_threads_run(std::chrono::nanoseconds cpu_time, std::chrono::nanoseconds longest) {
  struct Awaited {
    int64_t thread;
    std::chrono::nanoseconds until;
  };
  std::vector<Awaited> awaited;
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end; task != end;
       task.increment(error)) {
    const auto thread = parse_integer(task->path().filename().native());
    if (thread && *thread != process::tid() && is_busy(*thread))
      awaited.push_back({*thread, cpu_time_of(*thread) + cpu_time});
  }
  const auto deadline = std::chrono::steady_clock::now() + longest;
  while (!awaited.empty() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(cpu_time / 4);
    std::erase_if(awaited, [](const Awaited& each) {
      return !is_busy(each.thread) || cpu_time_of(each.thread) >= each.until;
    });
  }
}

bool finish_on_another_thread(std::function<void()> work, std::chrono::nanoseconds timeout) {
  std::packaged_task<void()> task(std::move(work));
  std::future<void> finished = task.get_future();
  std::thread worker(std::move(task));
  if (finished.wait_for(timeout) != std::future_status::ready) {
    worker.detach();
    return false;
  }
  worker.join();
  finished.get();
  return true;
}

}  // namespace simple_trace
