#include "sinks/open_sinks.h"

#include <fcntl.h>

#include "sinks/line_writer.h"
#include "sinks/text_sink.h"

namespace simple_trace {

SinkFactory open_sinks(const Options& options, Destination& destination, int console_descriptor,
                       int rank) {
  const auto console = destination.console();
  auto writer = console ? std::make_shared<LineWriter>(*console, console_descriptor)
                        : std::make_shared<LineWriter>(destination.open(O_WRONLY | O_APPEND, rank));
  const TextStyle style{.details = Details::of(options),
                        .ipex = options.format == "ipex",
                        .colour = writer->wants_colour()};
  return [writer, style](const ThreadId& /*thread*/) {
    return std::make_unique<TextSink>(writer, style);
  };
}

}  // namespace simple_trace
