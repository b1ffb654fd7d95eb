#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

// Copies and reads bytes of storages, wherever they are. Tensors are kept in this way, and not by
// their elements, so that their strides and their overlaps survive.
namespace simple_trace::capture {

struct ByteRange {
  size_t first = 0;
  size_t end = 0;

  // From the cache line of a readable tensor's first element to the end of its last.
  static ByteRange of(const at::Tensor& tensor);

  [[nodiscard]] size_t size() const { return end - first; }
  [[nodiscard]] bool covers(const ByteRange& other) const {
    return other.size() == 0 || (first <= other.first && other.end <= end);
  }
  void add(const ByteRange& other) {
    if (other.size() == 0) return;
    *this = size() == 0 ? other : ByteRange{std::min(first, other.first), std::max(end, other.end)};
  }
};

struct Copy {
  size_t size = 0;
  std::unique_ptr<char[]> on_host{};
  c10::Storage on_device{};
  std::optional<c10::Stream> stream{};  // that fills `on_device`
};

// These throw std::exception if the bytes cannot be had. A copy that stays on the device is queued
// on the current stream, and any other waits for that stream.
enum class CopyTo : uint8_t { SameDevice, Host };
std::shared_ptr<const Copy> copy_bytes(const c10::Storage& storage, ByteRange range, CopyTo target);
void copy_host_bytes(const c10::Storage& storage, ByteRange range, char* target);
void with_bytes(const Copy& copy, const std::function<void(std::string_view)>& use);

}  // namespace simple_trace::capture
