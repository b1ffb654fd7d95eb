#include <sys/mman.h>
#include <unistd.h>

#include <string>

#include "read_everything.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const int file = memfd_create("input", 0);
  if (ftruncate(file, 0) != 0 || pwrite(file, data, size, 0) < 0) return -1;
  read_everything("/proc/self/fd/" + std::to_string(file));
  return 0;
}
