#pragma once

#include <functional>
#include <optional>
#include <span>

#include "check/ignore_list.h"
#include "dump/dump_folder.h"
#include "event/consumer.h"
#include "recording/write/block_file.h"
#include "session/destination.h"
#include "session/filter.h"
#include "session/options.h"

// The table of everything that can receive calls.
namespace simple_trace {

// What a consumer is given when a process runs its first traced op.
struct Opening {
  const Settings& options;
  const Details& gathered;
  Destination& destination;
  Globs& globs;
  bool prints_to_descriptor;
  bool is_in_enabling_process;  // and not in a child that has inherited the session
  std::shared_ptr<const rules::IgnoreList> ignored;
  // With `dump=`.
  std::shared_ptr<const dump::DumpFolder> dumps;
  std::shared_ptr<DumpStore> dump_store;
  // The recording's row sets it for the rows below, if `keep` will overwrite the file.
  std::weak_ptr<files::OutputFile> bounded_recording{};
  std::shared_ptr<recording::BlockFile> recording{};  // that row sets this for the session
};

// Returns the consumer for a thread, which may be the same one for all threads.
using ConsumerForThread = std::function<std::shared_ptr<Consumer>(const ThreadId&)>;

inline constexpr std::string_view kRecordingTitle = "recording";

struct ConsumerRow {
  std::string_view title;                          // for the message if it fails
  std::optional<Needs> (*needs)(const Settings&);  // empty if it is not asked for
  ConsumerForThread (*open)(Opening&);
  bool is_filtered = false;  // it gets only the calls that pass op=, skip= and the other filters
  bool runs_rules = false;
};

// Consumers get each call in this order.
std::span<const ConsumerRow> consumer_table();

// The union of what the consumers that these options ask for need.
Needs needs_of(const Settings& options);

}  // namespace simple_trace
