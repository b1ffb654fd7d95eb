// Preload this to take features from the file system, as some network ones lack them. LACKS in the
// environment names any of fallocate, mappings and locks. The locks are accepted but not kept.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstdarg>
#include <cstdlib>
#include <cstring>

namespace {

bool lacks(const char* feature) {
  const char* features = std::getenv("LACKS");
  return features != nullptr && std::strstr(features, feature) != nullptr;
}

template <class Function>
Function* real(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

extern "C" int fallocate(int descriptor, int mode, off_t offset, off_t bytes) {
  if (!lacks("fallocate")) return real(fallocate, "fallocate")(descriptor, mode, offset, bytes);
  errno = EOPNOTSUPP;
  return -1;
}

extern "C" void* mmap(void* at, size_t bytes, int access, int flags, int descriptor,
                      off_t offset) noexcept {
  if (descriptor < 0 || (flags & MAP_SHARED) == 0 || !lacks("mappings"))
    return real(mmap, "mmap")(at, bytes, access, flags, descriptor, offset);
  errno = ENODEV;
  return MAP_FAILED;
}

extern "C" int fcntl(int descriptor, int command, ...) {
  va_list rest;
  va_start(rest, command);
  void* argument = va_arg(rest, void*);
  va_end(rest);
  if ((command != F_OFD_GETLK && command != F_OFD_SETLK) || !lacks("locks"))
    return real(fcntl, "fcntl")(descriptor, command, argument);
  if (command == F_OFD_GETLK) static_cast<struct flock*>(argument)->l_type = F_UNLCK;
  return 0;
}
