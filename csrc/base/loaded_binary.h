#pragma once

#include <link.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

namespace simple_trace {

// The program, or one of the libraries that it has loaded.
struct LoadedBinary {
  const char* path;  // empty for the program
  uintptr_t base;
  std::span<const Elf64_Phdr> segments;

  // Empty if the address is in none, as for generated code.
  static std::optional<LoadedBinary> at(uintptr_t address) {
    std::pair search{address, std::optional<LoadedBinary>()};
    dl_iterate_phdr(
        [](dl_phdr_info* info, size_t /*size*/, void* data) {
          auto& [wanted, found] = *static_cast<decltype(search)*>(data);
          const LoadedBinary binary{
              info->dlpi_name, info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}};
          if (binary.contains(wanted)) found = binary;
          return found ? 1 : 0;
        },
        &search);
    return search.second;
  }

  [[nodiscard]] bool contains(uintptr_t address) const {
    return std::ranges::any_of(segments, [&](const Elf64_Phdr& part) {
      return part.p_type == PT_LOAD && address - base - part.p_vaddr < part.p_memsz;
    });
  }
  // Null if it has none of that type.
  [[nodiscard]] const Elf64_Phdr* segment(uint32_t type) const {
    const auto found = std::ranges::find(segments, type, &Elf64_Phdr::p_type);
    return found != segments.end() ? &*found : nullptr;
  }
  template <class Pointee>
  [[nodiscard]] Pointee* pointer(uintptr_t offset) const {
    return reinterpret_cast<Pointee*>(base + offset);  // NOLINT(performance-no-int-to-ptr)
  }
};

}  // namespace simple_trace
