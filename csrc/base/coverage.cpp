#include "base/coverage.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "base/leaked_singleton.h"
#include "base/messages.h"
#include "base/process.h"

namespace simple_trace {
namespace {

// A job with thousands of damaged files is as incomplete as one with a hundred.
constexpr size_t kMostEntries = 100;
constexpr size_t kMostLossesNamed = 5;

std::atomic<void (*)()> coverage_listener{nullptr};

Coverage& coverage_of_process() {
  return leaked_singleton([] { return Coverage(); });
}

template <class Change>
void change_process_coverage(const Change& change) {
  const std::lock_guard lock(process::mutex());
  const size_t before = coverage_of_process().size();
  change(coverage_of_process());
  if (coverage_of_process().size() != before && coverage_listener != nullptr)
    coverage_listener.load()();
}

}  // namespace

void Coverage::lose(std::string_view what) {
  if (losses_.size() < kMostEntries && std::ranges::count(losses_, what) == 0)
    losses_.emplace_back(what);
}

void Coverage::skip(std::string_view rule, std::string_view reason) {
  const auto is_same = [&](const Skip& one) { return one.rule == rule && one.reason == reason; };
  if (skips_.size() < kMostEntries && std::ranges::none_of(skips_, is_same))
    skips_.push_back({std::string(rule), std::string(reason)});
}

void Coverage::add(const Coverage& other) {
  for (const std::string& loss : other.losses_) lose(loss);
  for (const auto& [rule, reason] : other.skips_) skip(rule, reason);
}

std::optional<std::string> Coverage::incomplete() const {
  if (losses_.empty()) return std::nullopt;
  std::string text;
  for (const std::string& loss : losses().first(std::min(losses_.size(), kMostLossesNamed)))
    text += (text.empty() ? "Incomplete: " : "; also, ") + loss;
  return text + (losses_.size() > kMostLossesNamed ? "; and more is missing." : ".");
}

std::string table_was_full(size_t most, std::string_view what) {
  return fmt::format(
      "the table of {} was full at {}, so later ones were not checked: trace a smaller part of the "
      "program",
      what, most);
}

std::string table_was_emptied(size_t most, std::string_view what) {
  return fmt::format("the table of {} was emptied at {}, so a brief fault may have been missed",
                     what, most);
}

void lose_in_process(std::string_view what) {
  report_later(std::string(what));
  change_process_coverage([&](Coverage& coverage) { coverage.lose(what); });
}

void skip_in_process(std::string_view rule, std::string_view reason) {
  change_process_coverage([&](Coverage& coverage) { coverage.skip(rule, reason); });
}

const Coverage& process_coverage() {
  return coverage_of_process();
}

void listen_to_process_coverage(void (*listener)()) {
  coverage_listener = listener;
}

}  // namespace simple_trace
