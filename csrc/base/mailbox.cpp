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

struct Letter {
  uint64_t checksum;  // tells a reader that the letter is whole, so that nobody needs a lock
  uint64_t size;
  std::array<char, 4080> bytes;
};

struct Box {
  static constexpr uint64_t kLetters = 256;

  std::atomic<uint64_t> posted;
  std::array<Letter, kLetters> letters;
};

std::atomic<Box*> attached_box{nullptr};
std::atomic<int> attached_segment{-1};

// A letter's checksum fits only its own topic.
uint64_t checksum_of(Topic topic, std::string_view text) {
  return XXH3_64bits_withSeed(text.data(), text.size(), static_cast<uint64_t>(topic));
}

}  // namespace

void join(int address) {
  const std::lock_guard lock(process::mutex());
  shmid_ds status{};
  if (shmctl(address, IPC_STAT, &status) != 0 || status.shm_segsz != sizeof(Box)) return;
  void* memory = shmat(address, nullptr, 0);
  if (reinterpret_cast<intptr_t>(memory) == -1) return;
  attached_box = static_cast<Box*>(memory);
  attached_segment = address;
}

void open() {
  const std::lock_guard lock(process::mutex());
  const int made = attached_box == nullptr ? shmget(IPC_PRIVATE, sizeof(Box), 0600) : -1;
  if (made < 0) return;
  join(made);
  shmctl(made, IPC_RMID, nullptr);  // on Linux, others can still attach it
}

int address() {
  return attached_segment;
}

void post(Topic topic, std::string_view message) {
  Box* box = attached_box;
  if (box == nullptr || message.size() > sizeof(Letter::bytes)) return;
  Letter& letter = box->letters[box->posted++ % Box::kLetters];
  std::ranges::copy(message, letter.bytes.begin());
  letter.size = message.size();
  letter.checksum = checksum_of(topic, message);
}

std::vector<std::string> read(Topic topic) {
  std::vector<std::string> messages;
  const Box* box = attached_box;
  const uint64_t end = box != nullptr ? box->posted.load() : 0;
  for (uint64_t number = end - std::min(end, Box::kLetters); number < end; ++number) {
    const Letter letter = box->letters[number % Box::kLetters];
    const std::string_view text(letter.bytes.data(), std::min(letter.size, sizeof(letter.bytes)));
    if (letter.checksum == checksum_of(topic, text)) messages.emplace_back(text);
  }
  return messages;
}

}  // namespace simple_trace::mailbox
