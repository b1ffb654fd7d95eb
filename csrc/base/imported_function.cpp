#include "base/imported_function.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <span>

#include "base/loaded_binary.h"

namespace simple_trace {

ImportedFunction::ImportedFunction(const void* function, std::string_view mangled_name) {
  const auto library = LoadedBinary::at(reinterpret_cast<uintptr_t>(function));
  const Elf64_Phdr* dynamic = library ? library->segment(PT_DYNAMIC) : nullptr;
  if (dynamic == nullptr) return;
  const auto value_of = [&](int64_t tag) -> uintptr_t {
    const auto* entry = library->pointer<const Elf64_Dyn>(dynamic->p_vaddr);
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) ++entry;
    // glibc has added the library's base to the addresses among these.
    return entry->d_un.d_ptr - (entry->d_un.d_ptr >= library->base ? library->base : 0);
  };
  if (value_of(DT_PLTREL) != DT_RELA) return;
  const auto* symbols = library->pointer<const Elf64_Sym>(value_of(DT_SYMTAB));
  const auto* names = library->pointer<const char>(value_of(DT_STRTAB));
  for (const Elf64_Rela& import : std::span(library->pointer<const Elf64_Rela>(value_of(DT_JMPREL)),
                                            value_of(DT_PLTRELSZ) / sizeof(Elf64_Rela))) {
    const Elf64_Sym& symbol = symbols[ELF64_R_SYM(import.r_info)];
    // In a program that is not position-independent, the address may be that of its own stub.
    if (symbol.st_shndx == SHN_UNDEF || mangled_name != names + symbol.st_name) continue;
    entry_ = library->pointer<const void*>(import.r_offset);
    const Elf64_Phdr* sealed = library->segment(PT_GNU_RELRO);
    is_read_only_ = sealed != nullptr && import.r_offset - sealed->p_vaddr < sealed->p_memsz;
    return;
  }
}

void ImportedFunction::redirect_to(const void* function) const {
  if (entry_ == nullptr || *entry_ == function) return;
  char* page =
      reinterpret_cast<char*>(entry_) - reinterpret_cast<uintptr_t>(entry_) % getpagesize();
  if (is_read_only_ && mprotect(page, 1, PROT_READ | PROT_WRITE) != 0) return;
  std::atomic_ref(*entry_).store(function, std::memory_order_release);
  if (is_read_only_) mprotect(page, 1, PROT_READ);
}

}  // namespace simple_trace
