#include "sinks/open_sinks.h"

#include <fcntl.h>

#include "recording/recording_sink.h"
#include "sinks/line_writer.h"
#include "sinks/text_sink.h"
#include "trace/quantities.h"

namespace simple_trace {

Output open_sinks(const Options& options, const Details& details, Destination& destination,
                  int console_descriptor, int rank) {
  if (details.only_for_nan || details.observed) return {};
  if (is_recording(options)) {
    const Destination::File opened = destination.open(O_RDWR, rank);
    auto file = std::make_shared<recording::BlockFile>(opened, parse_size(options.keep));
    return {[file, details](const ThreadId& thread) {
              return std::make_shared<recording::RecordingSink>(file, thread, details);
            },
            opened.path};
  }
  const auto console = destination.console();
  auto writer = console ? std::make_shared<LineWriter>(*console, console_descriptor)
                        : std::make_shared<LineWriter>(destination.open(O_WRONLY | O_APPEND, rank));
  const TextStyle style{
      .details = details, .ipex = options.format == "ipex", .colour = writer->wants_colour()};
  return {[writer, style](const ThreadId& /*thread*/) {
    return std::make_shared<TextSink>(writer, style);
  }};
}

}  // namespace simple_trace
