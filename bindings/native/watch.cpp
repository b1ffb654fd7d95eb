#include "watch.h"

#include <nanobind/nanobind.h>

#include <unordered_map>

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

// The objects that have had one address. Never freed, so that any thread may look without a lock.
struct Lives {
  std::atomic<uint64_t> deaths{0};
  nb::object reference;
  Symbol name;
};

Lives& lives_at(PyObject* object) {
  static auto& all = *new std::unordered_map<PyObject*, Lives>;
  Lives& lives = all[object];
  if (!lives.reference) {
    lives.reference = nb::weakref(object, nb::cpp_function([&lives](nb::handle /*reference*/) {
                                    ++lives.deaths;
                                    lives.name = {};
                                    lives.reference.reset();
                                  }));
  }
  return lives;
}

}  // namespace

Watched watch(PyObject* object) {
  const Lives& lives = lives_at(object);
  return {&lives.deaths, lives.deaths};
}

Symbol& name_of_watched(PyObject* object) {
  return lives_at(object).name;
}

}  // namespace simple_trace::python
