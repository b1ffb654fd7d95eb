#pragma once

#include <string_view>

namespace simple_trace {

// The entry of a loaded library's procedure linkage table through which it calls one function.
// Changing it affects only that library, and is safe while other threads make the call.
class ImportedFunction {
 public:
  // `in_library` is any address in the library.
  ImportedFunction(const void* in_library, std::string_view mangled_name);

  // It does nothing if the library was linked to call the function directly.
  void redirect_to(const void* function) const;

 private:
  const void** entry_ = nullptr;
  bool is_read_only_ = false;  // as after linking with -z now
};

}  // namespace simple_trace
