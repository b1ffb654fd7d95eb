#pragma once

#include <string_view>

namespace simple_trace {

// The entry of a library's procedure linkage table through which it calls a function of its own.
// Changing it affects only that library, and is safe while other threads make the call.
class ImportedFunction {
 public:
  ImportedFunction(const void* function, std::string_view mangled_name);

  // It does nothing if the library was linked to call the function directly.
  void redirect_to(const void* function) const;

 private:
  const void** entry_ = nullptr;
  bool is_read_only_ = false;  // as after linking with -z now
};

}  // namespace simple_trace
