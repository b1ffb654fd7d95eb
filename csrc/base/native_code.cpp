#include "base/native_code.h"

#include <backtrace.h>
#include <cxxabi.h>
#include <link.h>
#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/leaked_singleton.h"
#include "base/loaded_binary.h"
#include "base/process.h"
#include "base/text.h"

namespace simple_trace {
namespace {

constexpr size_t kMaxFunctionLength = 200;

constexpr std::string_view kTorchBinaries[] = {"libtorch.so",  "libtorch_cpu", "libtorch_cuda",
                                               "libtorch_xpu", "libtorch_hip", "libtorch_python",
                                               "libc10"};
constexpr std::string_view kRuntimeBinaries[] = {
    "libsimple_trace", "libstdc++", "libc++",  "libc.so", "libpthread",
    "libgcc_s",        "libgomp",   "libiomp", "libomp",  "ld-linux"};
constexpr std::string_view kPythonBinaries[] = {"python3", "libpython"};
// Their templates and inline functions are compiled into the program's own binary.
constexpr std::string_view kLibraryFolders[] = {
    "/ATen/", "/c10/", "/torch/csrc/", "/include/torch/", "/include/c++/", "/include/pybind11/"};
constexpr std::string_view kMangledNamespaces[] = {"2at", "3c10",       "5torch",
                                                   "St",  "9__gnu_cxx", "8pybind11"};
constexpr std::string_view kMangledStep = "4stepESt8functionIFN2at6TensorEvEE";
constexpr std::string_view kMangledEngine = "_ZN5torch8autograd6Engine";

bool starts_with_any(std::string_view text, std::span<const std::string_view> starts) {
  return std::ranges::any_of(starts, [&](auto start) { return text.starts_with(start); });
}

struct Binary {
  std::string name;  // empty if the address is in none, as for generated code
  uintptr_t base = 0;
  bool is_in_package = false;
};

std::string name_of(std::string_view path) {
  if (path.empty()) path = program_invocation_short_name;
  return std::string(path.substr(path.rfind('/') + 1));
}

Binary binary_at(uintptr_t address) {
  const auto loaded = LoadedBinary::at(address);
  if (!loaded) return {};
  return {name_of(loaded->path), loaded->base, std::strstr(loaded->path, "-packages/") != nullptr};
}

// One function that an address lies in. Inlining makes several.
struct SourceFrame {
  std::string function;  // mangled
  std::string file;      // empty without debug information
  int line = 0;

  [[nodiscard]] bool is_programs() const {
    if (!file.empty()) {
      return std::ranges::none_of(
          kLibraryFolders, [&](auto folder) { return file.find(folder) != std::string::npos; });
    }
    const size_t name = function.find_first_not_of("_ZNKVRO");
    return !function.starts_with("_Z") || name == std::string::npos ||
           !starts_with_any(std::string_view(function).substr(name), kMangledNamespaces);
  }
};

// Use it under process::mutex().
class Symbols {
 public:
  // Innermost first. There is at least one, though nothing may be known about it.
  std::vector<SourceFrame> frames_at(uintptr_t address, const Binary& binary) {
    if (!known_.contains({binary.name, binary.base})) read_binaries(binary);
    std::vector<SourceFrame> frames;
    backtrace_pcinfo(state_, address, add_frame, ignore_error, &frames);
    if (frames.empty()) frames.emplace_back();
    backtrace_syminfo(state_, address, name_frame, ignore_error, &frames.back());
    return frames;
  }

 private:
  // libbacktrace knows only the binaries that were loaded when its state was first used.
  void read_binaries(const Binary& needed) {
    state_ = backtrace_create_state(nullptr, /*threaded=*/0, ignore_error, nullptr);
    if (state_ == nullptr) throw std::bad_alloc();
    known_ = {{needed.name, needed.base}};
    dl_iterate_phdr(
        [](dl_phdr_info* loaded, size_t /*size*/, void* known) {
          static_cast<decltype(known_)*>(known)->emplace(name_of(loaded->dlpi_name),
                                                         loaded->dlpi_addr);
          return 0;
        },
        &known_);
  }

  // A binary without symbols or debug information is no failure.
  static void ignore_error(void* /*data*/, const char* /*message*/, int /*error*/) {}

  static int add_frame(void* frames, uintptr_t /*address*/, const char* file, int line,
                       const char* function) {
    static_cast<std::vector<SourceFrame>*>(frames)->push_back(
        {function != nullptr ? function : "", file != nullptr && line > 0 ? file : "", line});
    return 0;
  }

  static void name_frame(void* frame, uintptr_t /*address*/, const char* function,
                         uintptr_t /*start*/, uintptr_t /*size*/) {
    if (function != nullptr) static_cast<SourceFrame*>(frame)->function = function;
  }

  backtrace_state* state_ = nullptr;
  std::set<std::pair<std::string, uintptr_t>> known_;
};

std::string demangled(const std::string& function) {
  const std::unique_ptr<char, decltype(&std::free)> name(
      function.starts_with("_Z") ? abi::__cxa_demangle(function.c_str(), nullptr, nullptr, nullptr)
                                 : nullptr,
      std::free);
  std::string_view text = name ? name.get() : function.c_str();
  // Spelt out, the types of its parameters can take hundreds of characters.
  int depth = 0;
  for (size_t i = text.rfind(')') + 1; i-- > 0;) {
    depth += (text[i] == ')' ? 1 : 0) - (text[i] == '(' ? 1 : 0);
    if (depth == 0) return std::string(prefix(text.substr(0, i), kMaxFunctionLength)) + "()";
  }
  return std::string(prefix(text, kMaxFunctionLength));
}

NativeCode resolve(uintptr_t address, bool reads_torch) {
  const Binary binary = binary_at(address);
  if (starts_with_any(binary.name, kPythonBinaries) || binary.name == "python")
    return {.is_boundary = true};
  const bool is_torchs = starts_with_any(binary.name, kTorchBinaries);
  if (binary.name.empty() || starts_with_any(binary.name, kRuntimeBinaries) ||
      (is_torchs && !reads_torch)) {
    return {};
  }
  NativeCode code{.is_in_package = binary.is_in_package};
  for (const SourceFrame& frame : leaked_singleton<Symbols>().frames_at(address, binary)) {
    code.is_optimizer_step |= frame.function.find(kMangledStep) != std::string::npos;
    code.is_boundary |= frame.function.starts_with(kMangledEngine);
    if (is_torchs || !code.file.empty() || !frame.is_programs()) continue;
    code.line = frame.file.empty() ? 0 : frame.line;
    code.file = Symbol::from_program(
        Symbol::Kind::File,
        !frame.file.empty()       ? std::filesystem::path(frame.file).lexically_normal().native()
        : !frame.function.empty() ? demangled(frame.function)
                                  : fmt::format("{}+{:#x}", binary.name, address - binary.base));
  }
  return code;
}

}  // namespace

const NativeCode& native_code_at(uintptr_t address, bool reads_torch) {
  const std::lock_guard lock(process::mutex());
  auto& resolved = leaked_singleton([] { return std::unordered_map<uintptr_t, NativeCode>(); });
  if (const auto found = resolved.find(address); found != resolved.end()) return found->second;
  const int error = errno;
  const NativeCode& code = resolved[address] = resolve(address, reads_torch);
  errno = error;
  return code;
}

}  // namespace simple_trace
