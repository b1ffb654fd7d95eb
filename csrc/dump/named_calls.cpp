#include "dump/named_calls.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "base/leaked_singleton.h"
#include "base/messages.h"
#include "base/text.h"
#include "report/report.h"

namespace simple_trace::dump {
namespace {

constexpr size_t kMostExpected = 1000;

// Whether each option and value, such as "at=154", has been met. Use it under process::mutex().
std::map<std::string, bool>& expected() {
  return leaked_singleton([] { return std::map<std::string, bool>(); });
}

std::vector<uint64_t> indexes_on(const ThreadId& thread, const std::vector<std::string>& indexes) {
  std::vector<uint64_t> own;
  for (const std::string& index : indexes) {
    const auto [name, number] = CallId::parts_of(index);
    if (number && name == thread.name.text()) own.push_back(*number);
  }
  return own;
}

Finding meet(std::string_view option, std::string_view what_happens, const Call& call) {
  const std::string given = fmt::format("{}={}", option, CallId::of(call).text());
  Finding finding{.rule = std::string(option),
                  .title = {},
                  .message = fmt::format("{} {} {}", given, what_happens, op_title(call))};
  add_location(finding, call);
  add_inputs(finding, call);
  const std::lock_guard lock(process::mutex());
  if (const auto found = expected().find(given); found != expected().end()) found->second = true;
  return finding;
}

}  // namespace

std::string read_call_index(std::string_view typed) {
  std::string index = lowercase(trimmed(typed));
  if (index.starts_with('#')) index.erase(0, 1);
  const auto [name, number] = CallId::parts_of(index);
  if (!number || *number < 0) {
    throw std::invalid_argument(
        "give a call's index as a report prints it, such as 154, thread-1:154 or process-2/154");
  }
  return fmt::format("{}{}", name, *number);
}

void expect_calls(std::string_view option, const std::vector<std::string>& indexes) {
  const std::lock_guard lock(process::mutex());
  for (const std::string& index : indexes) {
    const auto [name, number] = CallId::parts_of(index);
    if (number && name.find('/') == std::string_view::npos && expected().size() < kMostExpected)
      expected().emplace(fmt::format("{}={}", option, index), false);
  }
}

std::vector<std::string> take_unmet_calls() {
  std::vector<std::string> complaints;
  const std::lock_guard lock(process::mutex());
  if (process::is_helper()) return complaints;
  for (const auto& [given, was_met] : std::exchange(expected(), {})) {
    if (!was_met) complaints.push_back(given + " matched nothing among the calls of this process");
  }
  return complaints;
}

NamedCalls::NamedCalls(const ThreadId& thread, const Options& options,
                       std::shared_ptr<DumpStore> dump_store,
                       std::shared_ptr<const DumpFolder> folder)
    : to_save_(indexes_on(thread, options.at)),
      to_stop_at_(indexes_on(thread, options.stop)),
      dump_store_(std::move(dump_store)),
      folder_(std::move(folder)) {}

void NamedCalls::call_into(const Call& call) {
  if (dump_store_ && std::ranges::count(to_save_, call.index) > 0) save(call);
  if (std::ranges::count(to_stop_at_, call.index) > 0)
    stop_ = finding_message(meet("stop", "stops before", call));
}

void NamedCalls::save(const Call& call) {
  Finding finding = meet("at", "saves", call);
  const std::string heading = finding_text(finding);
  const auto dump_files = std::make_shared<DumpFiles>(dump_store_->borrow(call));
  const DumpRequest request{.handle = {call.op, CallId::of(call)}, .files = dump_files};
  const auto subfolder = folder_->save_asked(finding, request);
  dump_files->files.clear();  // they refer to the program's own tensors
  if (subfolder) running_.push_back({call.index, *subfolder, request, heading});
  report(finding_message(finding));
}

void NamedCalls::step_out(const Call& call) {
  if (running_.empty() || running_.back().index != call.index) return;
  Running ended = std::move(running_.back());
  running_.pop_back();
  if (!call.failed()) return;
  ended.request.errors = {call.error};
  try {
    write_replay(ended.subfolder, ended.request, *ended.request.files, ended.report);
  } catch (const std::system_error& failure) {
    report(failure.what());
  }
}

}  // namespace simple_trace::dump
