#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "analysis/analysis.h"
#include "dump/dump_folder.h"
#include "event/consumer.h"
#include "recording/write/block_file.h"
#include "session/destination.h"
#include "session/options.h"

// The table of everything that can receive calls.
namespace simple_trace {

// What a consumer is given when a process runs its first traced op.
struct Opening {
  const Settings& options;
  const Details& gathered;
  Destination& destination;
  bool prints_to_descriptor;
  bool is_in_enabling_process;  // and not in a child that has inherited the session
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
  std::string_view title;                                      // for the message if it fails
  std::function<std::optional<Needs>(const Settings&)> needs;  // empty if it is not asked for
  std::function<ConsumerForThread(Opening&)> open;
  bool is_filtered = false;  // it gets only the calls that pass op=, skip= and the other filters
  const analysis::Kind* analysis = nullptr;
};

ConsumerRow row_for(const analysis::Kind& kind);
// Consumers get each call in this order. Only tests change the table.
std::vector<ConsumerRow>& consumer_table();
std::vector<const analysis::Kind*> analysis_kinds();

// The union of what the consumers that these options ask for need.
Needs needs_of(const Settings& options);

}  // namespace simple_trace
