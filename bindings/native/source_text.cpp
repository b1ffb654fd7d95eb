#include "source_text.h"

#include <nanobind/nanobind.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <span>
#include <sstream>

#include "base/leaked_singleton.h"
#include "event/source_lines.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

constexpr size_t kMostFilesCached = 64;

struct SourceFile {
  int64_t changed_ns = -1;
  std::vector<std::string> lines{};
  // Set if the file is newer than the process, and so may not be what the program read. It is None
  // if the file does not compile.
  nb::object compiled{};
};

nb::object compile(const std::string& file) {
  std::ostringstream text;
  text << std::ifstream(file).rdbuf();
  const auto compiled =
      nb::steal(Py_CompileString(text.str().c_str(), file.c_str(), Py_file_input));
  PyErr_Clear();
  return compiled ? compiled : nb::none();
}

bool contains(nb::handle outer, PyCodeObject* code) {
  if (!PyCode_Check(outer.ptr())) return false;
  if (outer.equal(nb::handle(reinterpret_cast<PyObject*>(code)))) return true;
  const nb::tuple constants = outer.attr("co_consts");
  return std::ranges::any_of(std::span(PySequence_Fast_ITEMS(constants.ptr()), constants.size()),
                             [&](nb::handle constant) { return contains(constant, code); });
}

}  // namespace

Symbol fingerprint_of_line(PyCodeObject* code, const std::string& file, int line) {
  auto& cache =
      leaked_singleton([] { return std::map<std::string, std::shared_ptr<const SourceFile>>(); });
  const int64_t changed_ns = last_change_ns(file);
  // It is held by a pointer, because compiling may let another thread in.
  std::shared_ptr<const SourceFile> source = cache[file];
  if (!source || source->changed_ns != changed_ns) {
    source = std::make_shared<SourceFile>(
        SourceFile{changed_ns, lines_in(file),
                   is_since_start_of_process(changed_ns) ? compile(file) : nb::object()});
    if (cache.size() > kMostFilesCached) cache.clear();
    cache[file] = source;
  }
  const bool is_as_read = !source->compiled || contains(source->compiled, code);
  if (!is_as_read || line < 1 || line > std::ssize(source->lines))
    return fingerprint_of(std::nullopt);
  return fingerprint_of(source->lines[line - 1]);
}

}  // namespace simple_trace::python
