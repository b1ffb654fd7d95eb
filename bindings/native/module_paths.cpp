#include "module_paths.h"

#include <algorithm>
#include <string>

#include "interpreter.h"
#include "module_tree.h"
#include "torch_objects.h"
#include "watch.h"

namespace simple_trace::python {
namespace {

constexpr size_t kMaxKnown = 400'000;

Symbol joined(Symbol base, const std::string& below) {
  return Symbol::from_program(Symbol::Kind::ModulePath, std::string(base.text()) + below);
}

Symbol remember(PyObject* module, Symbol path, const PyWeakRef& owner) {
  ModuleNotes& notes = notes_on(module);
  notes.owner = owner;
  return notes.path = path;
}

// A model's methods, and the code around it, often call its parts directly. Such a part is named by
// the outermost ancestor that the frames refer to.
Symbol find_outermost_path(PyObject* called, const ModulePaths::Entry& entry) {
  PyObject* module = unwrapped(called);
  const Symbol before = notes_on(module).path;
  if (entry.keeps_last_path && !before.empty()) return before;
  if (entry.is_given) return remember(module, class_of(module), {});
  const auto depth = [](Symbol path) { return std::ranges::count(path.text(), '.'); };
  Symbol path = standalone_path(module);
  PyWeakRef owner = notes_on(module).owner;
  for (PyObject* outer : visible_modules()) {
    const auto below = unwrapped(outer) != module ? path_below(outer, module) : std::nullopt;
    const Symbol longer = below ? joined(standalone_path(outer), *below) : Symbol();
    if (depth(longer) > depth(path)) std::tie(path, owner) = std::pair(longer, watch(outer));
  }
  if (path != before) name_parameters(called, path);
  return remember(module, path, owner);
}

Symbol find_inner_path(std::span<PyObject* const> running, Symbol callers_path) {
  PyObject* module = unwrapped(running.front());
  for (PyObject* outer : running.subspan(1)) {
    const Symbol base = outer == running[1] ? callers_path : notes_on(unwrapped(outer)).path;
    if (unwrapped(outer) == module) return base;
    if (const auto below = path_below(outer, module))
      return remember(module, joined(base, *below), watch(outer));
  }
  // It is called by a module that does not own it. Without parameters, it is just a function.
  if (!has_parameters(module) || class_of(module).text() == torch_objects.load()->graph_class)
    return remember(module, callers_path, {});
  const Symbol path = joined(callers_path, ".<" + std::string(class_of(module).text()) + '>');
  if (path != notes_on(module).path) name_parameters(module, path);
  return remember(module, path, {});
}

}  // namespace

[[gnu::noinline]] Symbol ModulePaths::path_of(std::span<PyObject* const> running,
                                              const Entry& entry) {
  Symbol path;
  for (size_t i = running.size(); i-- > 0;) {
    sweeper_.make_room(
        known_, [](const auto& item) { return !item.second.module.alive(); }, kMaxKnown);
    const bool is_outermost = i + 1 == running.size();
    Known& known = known_[{running[i], is_outermost ? entry.key() : 4 * uintptr_t{path.id()} + 3}];
    if (!known.module.alive()) {
      with_interpreter([&] {
        known = {watch(running[i]), is_outermost ? find_outermost_path(running[i], entry)
                                                 : find_inner_path(running.subspan(i), path)};
      });
    }
    path = known.path;
  }
  return path;
}

}  // namespace simple_trace::python
