// Prints, as JSON, what a guard around each request and a native source line cost, in microseconds.

#include <ATen/core/Tensor.h>
#include <ATen/ops/ones.h>
#include <simple_trace/simple_trace.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <optional>

namespace {

constexpr int kRounds = 21;
constexpr int kRequests = 5000;

double microseconds(const std::function<void()>& work, int times) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < times; ++i) work();
  const std::chrono::duration<double, std::micro> taken = std::chrono::steady_clock::now() - start;
  return taken.count() / times;
}

}  // namespace

int main() {
  namespace st = simple_trace;
  const auto folder =
      std::filesystem::temp_directory_path() / ("guards-" + std::to_string(getpid()));
  std::filesystem::create_directory(folder);
  const std::string output = folder / "run.trace";
  at::Tensor x = at::ones({2});
  const auto op = [&] { x.neg_(); };
  const auto under_one_guard = [&](const st::Options& options, int times = kRequests) {
    const st::TraceGuard guard{options};
    return microseconds(op, times);
  };
  const auto with_a_guard_each = [&](const st::Options& options) {
    return microseconds(
        [&] {
          const st::TraceGuard guard{options};
          op();
        },
        kRequests);
  };
  under_one_guard({.output = "/dev/null"}, 1);
  const double first_line = under_one_guard({.where = true, .output = "/dev/null"}, 1);

  const std::map<std::string, std::function<double()>> cases{
      {"an op, untraced", [&] { return microseconds(op, kRequests); }},
      {"an op, as text", [&] { return under_one_guard({.output = "/dev/null"}); }},
      {"an op, as text with where",
       [&] { return under_one_guard({.where = true, .output = "/dev/null"}); }},
      {"an op, recorded", [&] { return under_one_guard({.output = output}); }},
      {"a guard and an op", [&] { return with_a_guard_each({.output = output}); }},
      {"a guard for this thread and an op",
       [&] { return with_a_guard_each({.output = output, .this_thread = true}); }},
      {"the same with nan",
       [&] { return with_a_guard_each({.nan = "1", .output = output, .this_thread = true}); }}};
  std::map<std::string, std::vector<double>> times;
  for (int round = 0; round < kRounds; ++round) {
    for (const auto& [name, measure] : cases) times[name].push_back(measure());
  }
  std::cout << "{\n";
  for (auto& [name, all] : times) {
    std::ranges::sort(all);
    std::cout << "  \"" << name << "\": " << all[kRounds / 2] << ",\n";
  }
  std::cout << "  \"the first line\": " << first_line << "\n}\n";
  std::filesystem::remove_all(folder);
}
