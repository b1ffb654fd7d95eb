#pragma once

#include <Python.h>

#include <span>

#include "interpreter.h"

// Walks the calling thread's Python frames from inside an op, when the thread has usually released
// the interpreter lock. The frames cannot change meanwhile, so we read them directly where their
// layout is known. The public API would need the lock, and would create an object for every frame.

#if PY_VERSION_HEX < 0x030f0000 && !defined(Py_GIL_DISABLED)
#define SIMPLE_TRACE_KNOWS_FRAMES
#endif

#if PY_VERSION_HEX < 0x030b0000
#include <frameobject.h>
#elif defined(SIMPLE_TRACE_KNOWS_FRAMES)
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe.h>
#endif
#undef Py_BUILD_CORE
#endif

namespace simple_trace::python {

// We mark a frame by clearing this flag, which only debuggers use. That distinguishes one call from
// the next, which may have the same address and arguments.
inline constexpr const char* kMarkAttribute = "f_trace_lines";

#ifdef SIMPLE_TRACE_KNOWS_FRAMES

#if PY_VERSION_HEX < 0x030e0000
using Slot = PyObject*;
inline PyObject* object_in(Slot slot) {
  return slot;
}
#else
using Slot = _PyStackRef;
inline PyObject* object_in(Slot slot) {
  return PyStackRef_IsTaggedInt(slot) ? nullptr : PyStackRef_AsPyObjectBorrow(slot);
}
#endif

struct Frame {
#if PY_VERSION_HEX < 0x030b0000
  PyFrameObject* raw;

  static Frame innermost(const PyThreadState& thread) { return {thread.frame}; }
  static Frame of(PyFrameObject* object) { return {object}; }
  [[nodiscard]] Frame outer() const { return {raw->f_back}; }
  [[nodiscard]] std::span<PyObject*> slots() const {
    const Py_ssize_t count = code()->co_nlocals + PyTuple_GET_SIZE(code()->co_cellvars) +
                             PyTuple_GET_SIZE(code()->co_freevars);
    return {raw->f_localsplus, static_cast<size_t>(count)};
  }
  [[nodiscard]] bool runs_code() const { return true; }
  [[nodiscard]] PyCodeObject* code() const { return raw->f_code; }
  [[nodiscard]] int offset() const { return 2 * raw->f_lasti; }
  [[nodiscard]] bool marked() const { return raw->f_trace_lines == 0; }
  [[nodiscard]] PyObject* first_slot() const {
    const Py_ssize_t* captured = code()->co_cell2arg;
    for (Py_ssize_t i = 0; captured != nullptr && i < PyTuple_GET_SIZE(code()->co_cellvars); ++i) {
      if (captured[i] == 0) return raw->f_localsplus[code()->co_nlocals + i];
    }
    return raw->f_localsplus[0];
  }
#else
  _PyInterpreterFrame* raw;

#if PY_VERSION_HEX < 0x030d0000
  static Frame innermost(const PyThreadState& thread) { return {thread.cframe->current_frame}; }
  [[nodiscard]] PyCodeObject* code() const { return raw->f_code; }
#else
  static Frame innermost(const PyThreadState& thread) { return {thread.current_frame}; }
  [[nodiscard]] PyCodeObject* code() const { return _PyFrame_GetCode(raw); }
#endif
  [[nodiscard]] Frame outer() const { return {raw->previous}; }
  static Frame of(PyFrameObject* object) { return {object->f_frame}; }
  // The interpreter has frames of its own, such as the one that follows each __init__ in 3.13.
  [[nodiscard]] bool runs_code() const {
#if PY_VERSION_HEX >= 0x030c0000
    if (raw->owner == FRAME_OWNED_BY_CSTACK) return false;
#endif
    return !_PyFrame_IsIncomplete(raw);
  }
  [[nodiscard]] std::span<Slot> slots() const {
    return {raw->localsplus, static_cast<size_t>(code()->co_nlocalsplus)};
  }
  [[nodiscard]] int offset() const { return 2 * _PyInterpreterFrame_LASTI(raw); }
  [[nodiscard]] bool marked() const {
    return raw->frame_obj != nullptr && raw->frame_obj->f_trace_lines == 0;
  }
  [[nodiscard]] PyObject* first_slot() const { return object_in(raw->localsplus[0]); }
#endif

  // Borrowed, and null if there is none.
  [[nodiscard]] PyObject* first_argument() const {
    const bool takes_any = code()->co_argcount > 0 || (code()->co_flags & CO_VARARGS) != 0;
    PyObject* first = takes_any ? first_slot() : nullptr;
    return first != nullptr && PyCell_Check(first) ? PyCell_GET(first) : first;
  }

  // These two need the interpreter lock. Asking for f_locals would keep the variables' values
  // alive.
  template <class Visit>
  void for_each_local(const Visit& visit) const {
    for (const Slot slot : slots()) {
      PyObject* object = object_in(slot);
      visit(object != nullptr && PyCell_Check(object) ? PyCell_GET(object) : object);
    }
  }
  [[nodiscard]] PyObject* globals() const { return raw->f_globals; }
};

// Innermost first, for as long as `visit` returns true.
template <class Visit>
void for_each_frame(const Visit& visit) {
  const PyThreadState* thread = interpreter_is_usable() ? PyGILState_GetThisThreadState() : nullptr;
  if (thread == nullptr) return;
  for (Frame frame = Frame::innermost(*thread); frame.raw != nullptr; frame = frame.outer()) {
    if (frame.runs_code() && !visit(frame)) return;
  }
}

#else

struct Frame {
  PyFrameObject* raw;

  static Frame of(PyFrameObject* object) { return {object}; }
  template <class Visit>
  void for_each_local(const Visit& visit) const {
    const auto locals = nanobind::steal(PyFrame_GetLocals(raw));
    for (const nanobind::handle value : locals.attr("values")()) visit(value.ptr());
  }
  [[nodiscard]] PyObject* globals() const {
    return nanobind::steal(PyFrame_GetGlobals(raw)).ptr();  // the frame keeps it
  }
  [[nodiscard]] PyCodeObject* code() const {
    PyCodeObject* code = PyFrame_GetCode(raw);
    Py_DECREF(code);  // the frame keeps it
    return code;
  }
  [[nodiscard]] int offset() const { return PyFrame_GetLasti(raw); }
  [[nodiscard]] bool marked() const {
    return !nanobind::cast<bool>(
        nanobind::handle(reinterpret_cast<PyObject*>(raw)).attr(kMarkAttribute));
  }
  [[nodiscard]] PyObject* first_argument() const {
    const auto names = nanobind::steal<nanobind::tuple>(PyCode_GetVarnames(code()));
    PyObject* first = names.size() > 0 ? PyFrame_GetVar(raw, names[0].ptr()) : nullptr;
    PyErr_Clear();
    Py_XDECREF(first);  // the frame keeps it
    return first;
  }
};

template <class Visit>
void for_each_frame(const Visit& visit) {
  if (!interpreter_is_usable() || PyGILState_GetThisThreadState() == nullptr) return;
  with_interpreter(
      [&] { for_each_frame_object([&](PyFrameObject* frame) { return visit(Frame{frame}); }); });
}

#endif

}  // namespace simple_trace::python
