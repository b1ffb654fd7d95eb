#include "session/consumers.h"

#include <stdexcept>

#include "base/line_writer.h"
#include "format/text_trace.h"
#include "recording/write/recorder.h"
#include "session/option_syntax.h"

namespace simple_trace {
namespace {

std::shared_ptr<LineWriter> text_writer(Destination& destination, bool prints_to_descriptor) {
  if (const auto console = destination.console())
    return std::make_shared<LineWriter>(*console, prints_to_descriptor);
  if (destination.is_stream()) return std::make_shared<LineWriter>(destination.open_stream());
  const auto claim = destination.open_file();
  return std::make_shared<LineWriter>(std::shared_ptr<OwnFile>(claim, &claim->file()));
}

}  // namespace

Output open_sinks(const Options& options, const Details& details, Destination& destination,
                  bool prints_to_descriptor) {
  if (details.only_for_nan || details.observed) return {};
  if (is_recording(options)) {
    if (destination.is_stream())
      throw std::invalid_argument("a recording needs a file, not a pipe or a device");
    const auto claim = destination.open_file();
    auto file = std::make_shared<recording::BlockFile>(claim, parse_size(options.keep));
    return {[file, details](const ThreadId& thread) {
              return std::make_shared<recording::Recorder>(file, thread, details);
            },
            claim};
  }
  const auto writer = text_writer(destination, prints_to_descriptor);
  const TextStyle style{
      .details = details, .ipex = options.format == "ipex", .colour = writer->wants_colour()};
  return {[writer, style](const ThreadId& /*thread*/) {
    return std::make_shared<TextTrace>(writer, style);
  }};
}

}  // namespace simple_trace
