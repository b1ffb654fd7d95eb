#include "capture/locate/torchscript.h"

#include <torch/csrc/jit/runtime/interpreter.h>

#include <algorithm>
#include <sstream>

#include "base/text.h"

namespace simple_trace::capture {
namespace {

constexpr size_t kMaxScriptPlaces = 100'000;
constexpr size_t kMaxScriptLineLength = 200;

bool is_torchs_file(std::string_view file) {
  return std::ranges::any_of(std::array{"-packages/torch/", "/torch/nn/"}, [&](const char* part) {
    return file.find(part) != std::string_view::npos;
  });
}

// Python names a root module by its class, which is one of these if it is TorchScript.
bool is_script_class(std::string_view name) {
  return name == "RecursiveScriptModule" || name == "TopLevelTracedModule";
}

// torch describes each running function as "instance(Class)::method".
std::pair<std::string_view, std::string_view> instance_and_class(std::string_view function) {
  const size_t open = function.find('(');
  const size_t close = function.find(")::");
  if (close == std::string_view::npos || open > close) return {};
  return {function.substr(0, open), function.substr(open + 1, close - open - 1)};
}

std::string script_module_path(std::string path, Symbol outermost_class) {
  const auto add = [&path](std::string_view name) {
    if (!name.empty()) path.append(path.empty() ? "" : ".").append(name);
  };
  for (const std::string& function : torch::jit::currentModuleHierarchy()) {
    const auto [instance, type] = instance_and_class(function);
    if (instance == "TOP") {
      const size_t last = path.rfind('.') + 1;
      const bool is_unnamed = is_script_class(std::string_view(path).substr(last));
      if (is_unnamed) path.erase(last > 0 ? last - 1 : 0);
      if (is_unnamed || path.empty()) add(outermost_class.empty() ? type : outermost_class.text());
    } else if (instance.find("UNKNOWN") != std::string_view::npos) {
      add(type);
    } else if (instance != "SELF" && instance != "CALL_FUNCTION") {
      add(instance);
    }
  }
  return path;
}

}  // namespace

Symbol running_script_class() {
  const std::vector<std::string> functions = torch::jit::currentModuleHierarchy();
  const std::string_view name =
      functions.empty() ? "" : instance_and_class(functions.front()).second;
  return name.empty() ? Symbol() : Symbol::from_program(Symbol::Kind::Class, name);
}

ScriptPlaces::Line ScriptPlaces::read_line(const torch::jit::SourceRange& serialised) {
  // A loaded module runs printed code, which remembers what it was made from.
  const torch::jit::SourceRange range =
      serialised.findSourceRangeThatGenerated().value_or(serialised);
  const std::shared_ptr<torch::jit::Source>& source = range.source();
  if (!source || range.start() >= source->size()) return {};
  const std::string file = source->filename().value_or("<TorchScript>");
  const size_t index = source->lineno_for_offset(range.start());
  const std::string text = source->get_line(index).str();

  // The source of a traced op is Python's stack, with a line such as "model.py(12): forward" each.
  if (text.starts_with(file + "(")) {
    std::istringstream stack(source->text_str().str());
    for (std::string frame; std::getline(stack, frame);) {
      const size_t close = frame.rfind("): ");
      const size_t open = frame.rfind('(', close);
      if (close == std::string::npos || open == std::string::npos || is_torchs_file(frame))
        continue;
      const auto number = parse_integer(frame.substr(open + 1, close - open - 1));
      return {Symbol::from_program(Symbol::Kind::File, frame.substr(0, open)),
              static_cast<int32_t>(number.value_or(0))};
    }
    return {};
  }
  if (is_torchs_file(file)) return {};
  const auto number =
      static_cast<int32_t>(source->filename() ? source->lineno_to_source_lineno(index) : index + 1);
  // The text is kept, since a deployed model seldom has its Python files beside it.
  return {
      Symbol::from_program(Symbol::Kind::File, file), number,
      Symbol::from_program(Symbol::Kind::SourceLine, prefix(trimmed(text), kMaxScriptLineLength))};
}

const ScriptPlaces::Line& ScriptPlaces::line_of(const torch::jit::SourceRange& range) {
  Line& line = lines_[{range.source().get(), range.start()}];
  if (line.source.expired() && range.source()) {
    line = read_line(range);
    line.source = range.source();
  }
  return line;
}

const Site& ScriptPlaces::current(const Site& entry, Symbol outermost_class) {
  if (lines_.size() + sites_.size() >= kMaxScriptPlaces) *this = {};
  Site found = entry;
  for (const torch::jit::StackEntry& frame : torch::jit::currentCallstack()) {  // innermost first
    const Line& line = line_of(frame.range);
    if (line.file.empty()) continue;
    std::tie(found.file, found.line, found.text) = std::tie(line.file, line.number, line.text);
    break;
  }
  std::string path = script_module_path(std::string(entry.module.text()), outermost_class);
  const Site*& site = sites_[{entry.id, found.file.id(), found.line, found.text.id(), path}];
  if (site == nullptr) {
    found.module = path.empty() ? Symbol() : Symbol::from_program(Symbol::Kind::ModulePath, path);
    site = &Site::from_program(found);
  }
  return *site;
}

}  // namespace simple_trace::capture
