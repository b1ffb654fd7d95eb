#include "interpreter.h"

#include <frameobject.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

std::atomic<bool> shutting_down{false};
std::atomic<int> visitors{0};
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { visitors = 0; });

struct Visit {
  Visit() { ++visitors; }
  ~Visit() { --visitors; }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;
};

}  // namespace

bool with_interpreter(const std::function<void()>& work) {
  const Visit visit;
  if (shutting_down) return false;
  const nb::gil_scoped_acquire lock;
  const nb::error_scope error_in_flight;
  try {
    work();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_KeyboardInterrupt)) {
      throw std::runtime_error(nb::repr(error.value()).c_str());
    }
    PyErr_SetInterrupt();
  }
  return true;
}

bool interpreter_is_usable() {
  return !shutting_down.load(std::memory_order_relaxed);
}

std::string file_system_bytes(nb::handle text) {
  const auto encoded = nb::steal<nb::bytes>(PyUnicode_EncodeFSDefault(text.ptr()));
  if (!encoded.is_valid()) throw nb::python_error();
  return {encoded.c_str(), encoded.size()};
}

nb::dict as_dict(nb::handle object) {
  return object && PyDict_Check(object.ptr()) ? nb::borrow<nb::dict>(object) : nb::dict();
}

nb::list as_list(nb::handle object) {
  return object && PyList_Check(object.ptr()) ? nb::borrow<nb::list>(object) : nb::list();
}

nb::dict own_attributes(PyObject* object) {
  const auto attributes = nb::steal(PyObject_GenericGetDict(object, nullptr));
  PyErr_Clear();
  return as_dict(attributes);
}

nb::handle own_attribute(PyObject* object, const char* name) {
  return PyDict_GetItemString(own_attributes(object).ptr(), name);
}

void for_each_frame_object(const std::function<bool(PyFrameObject*)>& visit) {
  const auto owned = [](PyFrameObject* frame) {
    return nb::steal(reinterpret_cast<PyObject*>(frame));
  };
  nb::object frame = owned(PyThreadState_GetFrame(PyThreadState_Get()));
  while (frame.is_valid()) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    frame = visit(raw) ? owned(PyFrame_GetBack(raw)) : nb::object();
  }
}

void stop_using_interpreter() {
  shutting_down = true;
  const nb::gil_scoped_release unlocked;
  for (int waited_ms = 0; visitors > 0 && waited_ms < 2000; ++waited_ms) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace simple_trace::python
