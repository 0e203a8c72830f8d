#include "sim/checker/host/redirect.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#include <atomic>
#include <bit>
#include <mutex>
#include <string>
#include <vector>

#include "sim/model/memory_block.h"

namespace ferry::sim {
namespace {

struct LoadedObject {
  std::string path;
  uintptr_t base;
  std::span<const Elf64_Phdr> segments;

  const Elf64_Phdr* segment(uint32_t type) const {
    for (const Elf64_Phdr& header : segments) {
      if (header.p_type == type) return &header;
    }
    return nullptr;
  }

  // The loader has made most addresses in the dynamic section absolute, but not everywhere.
  template <typename T>
  T* at(uintptr_t address) const {
    return std::bit_cast<T*>(address < base ? base + address : address);
  }
};

// Whether the relocation fills a slot with nothing but a symbol's address.
bool is_table_slot(const Elf64_Rela& relocation) {
  const auto type = ELF64_R_TYPE(relocation.r_info);
#ifdef __aarch64__
  return type == R_AARCH64_JUMP_SLOT || type == R_AARCH64_GLOB_DAT;
#elif defined(__x86_64__)
  return type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT;
#else
  return type != type;
#endif
}

void fill_slot(const LoadedObject& object, uintptr_t offset, void* value) {
  const std::atomic_ref slot(*std::bit_cast<void**>(object.base + offset));
  if (slot.load() == value) return;
  const auto page_of = [&](uintptr_t address) { return (object.base + address) / page_size() * page_size(); };
  const Elf64_Phdr* sealed = object.segment(PT_GNU_RELRO);
  const bool read_only = sealed != nullptr && page_of(offset) >= page_of(sealed->p_vaddr) &&
                         page_of(offset) < page_of(sealed->p_vaddr + sealed->p_memsz);
  void* page = std::bit_cast<void*>(page_of(offset));
  if (read_only && mprotect(page, page_size(), PROT_READ | PROT_WRITE) != 0) return;
  slot.store(value);
  if (read_only) mprotect(page, page_size(), PROT_READ);
}

void redirect_object(const LoadedObject& object, const Elf64_Dyn* dynamic, std::span<const Redirection> redirections) {
  const auto entry = [&](int64_t tag) {
    const Elf64_Dyn* found = dynamic;
    while (found->d_tag != DT_NULL && found->d_tag != tag) ++found;
    return found->d_tag == tag ? found->d_un.d_val : 0;
  };
  const auto* symbols = object.at<const Elf64_Sym>(entry(DT_SYMTAB));
  const auto* names = object.at<const char>(entry(DT_STRTAB));
  const auto table = [&](int64_t address, int64_t size) {
    return std::span(object.at<const Elf64_Rela>(entry(address)), entry(size) / sizeof(Elf64_Rela));
  };
  // The relative relocations come first. They are the bulk of a large library's and name no symbol.
  for (const auto relocations :
       {table(DT_JMPREL, DT_PLTRELSZ), table(DT_RELA, DT_RELASZ).subspan(entry(DT_RELACOUNT))}) {
    for (const Elf64_Rela& relocation : relocations) {
      if (!is_table_slot(relocation)) continue;
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      if (symbol.st_shndx != SHN_UNDEF) continue;
      const std::string_view name = names + symbol.st_name;
      for (const Redirection& redirection : redirections) {
        if (name == redirection.symbol) fill_slot(object, relocation.r_offset, redirection.replacement);
      }
    }
  }
}

std::vector<LoadedObject> loaded_objects() {
  std::vector<LoadedObject> objects;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* result) {
        static_cast<std::vector<LoadedObject>*>(result)->push_back(
            {info->dlpi_name, info->dlpi_addr, {info->dlpi_phdr, info->dlpi_phnum}});
        return 0;
      },
      &objects);
  return objects;
}

}  // namespace

uint64_t objects_ever_loaded() {
  uint64_t count = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* result) {
        *static_cast<uint64_t*>(result) = info->dlpi_adds;
        return 1;
      },
      &count);
  return count;
}

bool redirect_calls(std::span<const Redirection> redirections) {
  static std::atomic<uint64_t> objects_seen{0};
  const uint64_t count = objects_ever_loaded();
  if (count == objects_seen) return false;
  static std::mutex redirecting;
  const std::lock_guard lock(redirecting);
  for (const LoadedObject& object : loaded_objects()) {
    // Opening it waits for a thread that is still loading it, and keeps it loaded meanwhile.
    void* handle = dlopen(object.path.empty() ? nullptr : object.path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (handle == nullptr) continue;
    const Elf64_Phdr* header = object.segment(PT_DYNAMIC);
    const auto* dynamic = header != nullptr ? std::bit_cast<const Elf64_Dyn*>(object.base + header->p_vaddr) : nullptr;
    if (dynamic != nullptr && dynamic != _DYNAMIC) redirect_object(object, dynamic, redirections);
    dlclose(handle);
  }
  objects_seen = count;
  return true;
}

}  // namespace ferry::sim
