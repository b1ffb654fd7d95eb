#include "stats/cuda/kernel_image.h"

#include <spdlog/fmt/fmt.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>
#include <span>
#include <sstream>
#include <stdexcept>

#include "stats/cuda/libraries.h"
#include "stats/cuda/sources.h"

namespace simple_trace::stats::cuda {
namespace {

// NVRTC has no standard library. This is as much of it as the kernel's headers use.
constexpr Source kStandardHeaders[] = {{"cstdint", R"(#pragma once
using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;)"},
                                       {"array", R"(#pragma once
namespace std {
template <class T, size_t kSize> struct array { T items[kSize]; };
})"},
                                       {"limits", R"(#pragma once
namespace std {
template <class T> struct numeric_limits {
  static T quiet_NaN() { return __uint_as_float(0x7fc00000); }
  static T infinity() { return __uint_as_float(0x7f800000); }
};
})"},
                                       {"cstddef", ""},
                                       {"cmath", ""}};
constexpr size_t kChecksumLength = 16;

const Nvrtc& nvrtc() {
  const Nvrtc* found = Nvrtc::get();
  if (found == nullptr) throw std::runtime_error("torch's NVRTC was not found");
  return *found;
}

void check_nvrtc(int result) {
  if (result != 0) throw std::runtime_error(fmt::format("NVRTC failed with error {}", result));
}

std::string output_of(Nvrtc::Program program, const Nvrtc::Output& output) {
  size_t size = 0;
  check_nvrtc(output.size(program, &size));
  std::string bytes(size, '\0');
  check_nvrtc(output.copy(program, bytes.data()));
  return bytes;
}

std::string checksum(std::string_view bytes) {
  return fmt::format("{:016x}", XXH3_64bits(bytes.data(), bytes.size()));
}

std::pair<int, int> nvrtc_version() {
  std::pair<int, int> version;
  check_nvrtc(nvrtc().version(&version.first, &version.second));
  return version;
}

// Empty if the user has no cache folder.
std::filesystem::path cache_file(int architecture) {
  const auto [major, minor] = nvrtc_version();
  std::string sources;
  for (const Source& source : kKernelSources) sources += source.text;
  const std::string name = fmt::format("torch-simple-trace/kernel-sm{}-nvrtc{}.{}-{}", architecture,
                                       major, minor, checksum(sources));
  for (const auto& [variable, folder] : {std::pair{"XDG_CACHE_HOME", ""}, {"HOME", ".cache"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return std::filesystem::path(value) / folder / name;
  }
  return {};
}

// The cache only saves time, so a failure is ignored. Ranks on several hosts may write at once.
void store(const std::filesystem::path& path, const std::string& contents) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  const std::string unfinished = fmt::format("{}.{:x}", path.native(), std::random_device{}());
  if ((std::ofstream(unfinished, std::ios::binary) << contents).flush())
    std::filesystem::rename(unfinished, path, error);
  std::filesystem::remove(unfinished, error);
}

}  // namespace

std::vector<int> supported_architectures() {
  int count = 0;
  check_nvrtc(nvrtc().count_architectures(&count));
  std::vector<int> architectures(count);
  check_nvrtc(nvrtc().list_architectures(architectures.data()));
  return architectures;
}

Compiled compile_kernel(int architecture, const std::vector<std::string>& more_options) {
  const std::vector<int> known = supported_architectures();
  const auto newer = std::ranges::upper_bound(known, architecture);
  if (newer == known.begin())
    throw std::runtime_error(fmt::format("torch's NVRTC does not support sm_{}", architecture));
  const bool exact = newer[-1] == architecture;
  const std::string target = fmt::format("-arch={}_{}", exact ? "sm" : "compute", newer[-1]);
  std::vector<const char*> options{"-std=c++20", "-default-device", "-w", target.c_str()};
  // Newer versions of NVRTC would otherwise call the driver to use a cache of their own.
  if (nvrtc_version() >= std::pair(12, 9)) options.push_back("--no-cache");
  for (const std::string& option : more_options) options.push_back(option.c_str());

  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const std::span<const Source> group :
       {std::span<const Source>(kKernelSources), {kStandardHeaders}}) {
    for (const Source& source : group) {
      names.push_back(source.name);
      texts.push_back(source.text);
    }
  }
  Nvrtc::Program program = nullptr;
  check_nvrtc(nvrtc().create(&program, "#include \"stats/cuda/kernel.cuh\"\n", "kernel.cu",
                             static_cast<int>(names.size()), texts.data(), names.data()));
  const std::unique_ptr<Nvrtc::Program, int (*)(Nvrtc::Program*)> owner(&program, nvrtc().destroy);
  const int result = nvrtc().compile(program, static_cast<int>(options.size()), options.data());
  std::string log = output_of(program, nvrtc().log);
  log.resize(std::min(log.size(), log.find('\0')));
  if (result != 0) throw std::runtime_error("NVRTC could not compile it: " + log);
  return {output_of(program, exact ? nvrtc().cubin : nvrtc().ptx), std::move(log)};
}

std::string cached_kernel(int architecture) {
  const std::filesystem::path path = cache_file(architecture);
  std::ostringstream file;
  file << std::ifstream(path, std::ios::binary).rdbuf();
  // Verify the checksum, because the driver takes no length and would overrun a truncated image.
  std::string image = file.str().erase(0, kChecksumLength);
  if (file.view().starts_with(checksum(image))) return image;
  image = compile_kernel(architecture).image;
  if (!path.empty()) store(path, checksum(image) + image);
  return image;
}

}  // namespace simple_trace::stats::cuda
