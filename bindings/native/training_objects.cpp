#include "training_objects.h"

#include <algorithm>
#include <limits>

#include "base/leaked_singleton.h"
#include "base/sweep.h"
#include "frames.h"
#include "interpreter.h"
#include "module_tree.h"
#include "session/steps.h"
#include "torch_objects.h"
#include "watch.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

// Use these two under the interpreter lock.
struct Optimizers {
  std::vector<std::pair<PyObject*, PyWeakRef>> known;
  Sweeper sweeper;
  bool has_unknown = false;
};
struct GroupTables {
  nb::dict names;
  nb::dict ranks;
};

// Converting any other object could run Python code, or wait for a device.
double number_in(PyObject* object) {
  if (object != nullptr && PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  return object != nullptr && PyLong_Check(object) ? PyLong_AsDouble(object)
                                                   : std::numeric_limits<double>::quiet_NaN();
}

std::vector<int> ranks_in(nb::handle group) {
  std::vector<int> ranks;
  for (const auto& [rank, in_group] :
       as_dict(PyDict_GetItem(leaked_singleton<GroupTables>().ranks.ptr(), group.ptr())))
    ranks.push_back(nb::cast<int>(rank));
  return ranks;
}

PyObject* optimizer_on_stack() {
  PyObject* optimizer = nullptr;
  // torch wraps step() in a function that takes only *args.
  for_each_frame([&](const Frame& frame) {
    PyObject* first = frame.first_argument();
    if (first != nullptr && PyTuple_Check(first) && PyTuple_GET_SIZE(first) > 0) {
      first = PyTuple_GET_ITEM(first, 0);
    }
    if (is_instance(first, torch_objects.load()->optimizer_type)) optimizer = first;
    return optimizer == nullptr;
  });
  return optimizer;
}

// A wrapper such as Lookahead has a property that leads to the groups of the optimizer inside it.
PyObject* with_own_groups(PyObject* optimizer) {
  constexpr int kMostWrappers = 4;
  for (int depth = 0; depth < kMostWrappers && !own_attribute(optimizer, "param_groups"); ++depth) {
    for (const auto& [name, value] : own_attributes(optimizer)) {
      if (is_instance(value.ptr(), torch_objects.load()->optimizer_type)) optimizer = value.ptr();
    }
  }
  return optimizer;
}

SteppingOptimizer contents_of(PyObject* optimizer, bool with_states) {
  SteppingOptimizer stepping{.optimizer = watch(optimizer)};
  optimizer = with_own_groups(optimizer);
  for (const nb::handle group : as_list(own_attribute(optimizer, "param_groups"))) {
    for (const nb::handle item : as_list(PyDict_GetItemString(as_dict(group).ptr(), "params"))) {
      if (void* parameter = tensor_impl_of(item.ptr())) stepping.parameters.push_back(parameter);
    }
    PyObject* rate = PyDict_GetItemString(as_dict(group).ptr(), "lr");
    stepping.rates.resize(stepping.parameters.size(), number_in(rate));
  }
  if (!with_states) return stepping;
  std::unordered_map<PyObject*, Symbol> keys;
  for (const auto& [item, state] : as_dict(own_attribute(optimizer, "state"))) {
    void* parameter = tensor_impl_of(item.ptr());
    for (const auto& [key, value] : as_dict(state)) {
      void* tensor = tensor_impl_of(value.ptr());
      if (parameter == nullptr || tensor == nullptr || !PyUnicode_Check(key.ptr())) continue;
      Symbol& name = keys[key.ptr()];
      if (name.empty())
        name = Symbol::from_program(Symbol::Kind::Parameter, file_system_bytes(key));
      stepping.states.push_back({parameter, name, tensor});
    }
  }
  return stepping;
}

void visit_saved(nb::handle saved, const std::function<void(void*)>& visit) {
  if (PyTuple_Check(saved.ptr())) {
    for (const nb::handle item : saved) visit_saved(item, visit);
  } else if (void* tensor = tensor_impl_of(nb::getattr(saved, "data", nb::none()).ptr())) {
    visit(tensor);
  }
}

}  // namespace

void with_stepping_optimizer(bool with_states,
                             const std::function<void(const SteppingOptimizer&)>& use) {
  PyObject* optimizer = torch_objects != nullptr ? optimizer_on_stack() : nullptr;
  if (optimizer == nullptr) return use({});
  with_interpreter([&] { use(contents_of(optimizer, with_states)); });
}

void note_optimizer(nb::handle optimizer) {
  auto& [known, sweeper, has_unknown] = leaked_singleton<Optimizers>();
  has_unknown |= optimizer.is_none();
  sweeper.make_room(known, [](const auto& one) { return !one.second.alive(); });
  if (!optimizer.is_none()) known.emplace_back(optimizer.ptr(), watch(optimizer.ptr()));
  expect_training();
}

bool may_an_optimizer_hold(const std::function<bool(void*)>& test) {
  bool may = true;
  with_interpreter([&] {
    const Optimizers& all = leaked_singleton<Optimizers>();
    may = all.has_unknown || torch_objects == nullptr ||
          std::ranges::any_of(all.known, [&](const auto& one) {
            return one.second.alive() &&
                   std::ranges::any_of(contents_of(one.first, /*with_states=*/false).parameters,
                                       test);
          });
  });
  return may;
}

void for_each_saved_tensor(const std::function<void(void*)>& visit) {
  const TorchObjects* torch = torch_objects;
  if (torch == nullptr) return;
  with_interpreter([&] {
    const nb::object node = torch->current_node();
    for (const nb::handle name : nb::steal(PyObject_Dir(node.type().ptr()))) {
      // The attribute raises if the node has already freed its tensors.
      if (file_system_bytes(name).starts_with(torch->saved_tensor_prefix))
        visit_saved(nb::getattr(node, name, nb::none()), visit);
    }
  });
}

std::vector<int> ranks_of_group(std::string_view name) {
  std::vector<int> ranks;
  with_interpreter([&] {
    for (const auto& [group, its_name] : leaked_singleton<GroupTables>().names) {
      if (ranks.empty() && file_system_bytes(its_name) == name) ranks = ranks_in(group);
    }
  });
  return ranks;
}

void* local_part_of(const void* address) {
  const nb::handle object(static_cast<PyObject*>(const_cast<void*>(address)));
  const auto& attributes = torch_objects.load()->local_attributes;
  const auto attribute = attributes.find(std::string_view(Py_TYPE(object.ptr())->tp_name));
  void* local = nullptr;
  if (attribute != attributes.end())
    with_interpreter([&] {
      local = tensor_impl_of(nb::getattr(object, attribute->second.c_str(), nb::none()).ptr());
    });
  return local;
}

// It reads only attributes, because repr() would run Python code inside an op.
Symbol placements_of(const void* address) {
  const nb::handle object(static_cast<PyObject*>(const_cast<void*>(address)));
  const TorchObjects& torch = *torch_objects;
  if (Py_TYPE(object.ptr())->tp_name != torch.distributed_class) return {};
  std::string text;
  with_interpreter([&] {
    const nb::object spec = nb::getattr(object, torch.spec_attribute.c_str(), nb::none());
    for (const nb::handle placement : nb::getattr(spec, "placements", nb::tuple())) {
      const nb::object detail =
          nb::getattr(placement, "dim", nb::getattr(placement, "reduce_op", nb::str("")));
      text.append(text.empty() ? "" : ", ")
          .append(nb::str(placement.type().attr("__name__")).c_str())
          .append("(")
          .append(nb::str(nb::handle(detail)).c_str())
          .append(")");
    }
  });
  return Symbol::from_program(Symbol::Kind::Class, text);
}

std::vector<Replica> visible_replicas() {
  const TorchObjects& torch = *torch_objects;
  std::vector<Replica> replicas;
  for (PyObject* wrapper : visible_instances_of(torch.replicating_class)) {
    const nb::handle group = own_attribute(wrapper, "process_group");
    if (!group) continue;
    Replica& replica = replicas.emplace_back();
    replica.ranks = ranks_in(group);
    replica.has_hook = nb::len(as_list(own_attribute(wrapper, torch.hooks_attribute.c_str()))) > 0;
    for (const nb::handle item :
         as_list(own_attribute(wrapper, torch.replicated_attribute.c_str())))
      replica.parameters.push_back(tensor_impl_of(item.ptr()));
  }
  return replicas;
}

void set_group_tables(const nb::dict& names, const nb::dict& ranks) {
  leaked_singleton<GroupTables>() = {names, ranks};
}

}  // namespace simple_trace::python
