#include "base/mailbox.h"

#include <sys/shm.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "base/process.h"

namespace simple_trace::mailbox {
namespace {

struct Slot {
  uint64_t checksum;  // tells a reader that the message is whole, so that nobody needs a lock
  uint64_t size;
  std::array<char, 4080> bytes;
};

struct SharedMemory {
  static constexpr uint64_t kSlots = 256;

  std::atomic<uint64_t> posted;
  std::array<Slot, kSlots> slots;
};

std::atomic<SharedMemory*> attached_shared{nullptr};
std::atomic<int> attached_segment{-1};

// The topic is the seed, so a message of another topic fails the check.
uint64_t checksum_of(Topic topic, std::string_view text) {
  return XXH3_64bits_withSeed(text.data(), text.size(), static_cast<uint64_t>(topic));
}

}  // namespace

void join(int address) {
  const std::lock_guard lock(process::mutex());
  shmid_ds status{};
  if (shmctl(address, IPC_STAT, &status) != 0 || status.shm_segsz != sizeof(SharedMemory)) return;
  void* memory = shmat(address, nullptr, 0);
  if (reinterpret_cast<intptr_t>(memory) == -1) return;
  attached_shared = static_cast<SharedMemory*>(memory);
  attached_segment = address;
}

void open() {
  const std::lock_guard lock(process::mutex());
  const int made =
      attached_shared == nullptr ? shmget(IPC_PRIVATE, sizeof(SharedMemory), 0600) : -1;
  if (made < 0) return;
  join(made);
  shmctl(made, IPC_RMID, nullptr);  // on Linux, others can still attach it
}

int address() {
  return attached_segment;
}

void post(Topic topic, std::string_view message) {
  SharedMemory* shared = attached_shared;
  if (shared == nullptr || message.size() > sizeof(Slot::bytes)) return;
  Slot& slot = shared->slots[shared->posted++ % SharedMemory::kSlots];
  std::ranges::copy(message, slot.bytes.begin());
  slot.size = message.size();
  slot.checksum = checksum_of(topic, message);
}

std::vector<std::string> read(Topic topic) {
  std::vector<std::string> messages;
  const SharedMemory* shared = attached_shared;
  const uint64_t end = shared != nullptr ? shared->posted.load() : 0;
  for (uint64_t number = end - std::min(end, SharedMemory::kSlots); number < end; ++number) {
    const Slot slot = shared->slots[number % SharedMemory::kSlots];
    const std::string_view text(slot.bytes.data(), std::min(slot.size, sizeof(slot.bytes)));
    if (slot.checksum == checksum_of(topic, text)) messages.emplace_back(text);
  }
  return messages;
}

}  // namespace simple_trace::mailbox
