#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <string>

namespace simple_trace::python {

// Runs `work` with the interpreter lock, from any thread, and returns true; or returns false if
// Python is shutting down, when taking the lock would end the thread. A Python error in `work`
// becomes a std::runtime_error, except Ctrl-C, which is handed back to the program.
bool with_interpreter(const std::function<void()>& work);

bool interpreter_is_usable();

// These need the lock.
std::string file_system_bytes(nanobind::handle text);
// Null if there is none. It looks only in the object's own dictionary, so it runs no Python code,
// which Dynamo might try to compile.
nanobind::handle own_attribute(PyObject* object, const char* name);
// That dictionary, or an empty one.
nanobind::dict own_attributes(PyObject* object);
// These give an empty one for any other object, since a program may put anything in an attribute.
nanobind::dict as_dict(nanobind::handle object);
nanobind::list as_list(nanobind::handle object);
// Innermost first, for as long as `visit` returns true.
void for_each_frame_object(const std::function<bool(PyFrameObject*)>& visit);

// For atexit. Waits for calls in progress on other threads.
void stop_using_interpreter();

}  // namespace simple_trace::python
