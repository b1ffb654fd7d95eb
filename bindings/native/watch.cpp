#include "watch.h"

#include <deque>
#include <vector>

#include "base/leaked_singleton.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

// A slot that serves one watched object after another. It is never freed, so any thread may read it
// without a lock.
struct WatchSlot {
  std::atomic<uint64_t> deaths{0};
  nb::object reference;
  ModuleNotes notes;
};

struct Watchlist {
  std::deque<WatchSlot> all;
  std::vector<WatchSlot*> vacant;
  std::unordered_map<PyObject*, WatchSlot*> living;
};

std::atomic<uint64_t> all_deaths{0};

WatchSlot& slot_of(PyObject* object) {
  auto& list = leaked_singleton<Watchlist>();
  if (const auto found = list.living.find(object); found != list.living.end())
    return *found->second;
  if (list.vacant.empty()) list.vacant.push_back(&list.all.emplace_back());
  WatchSlot* slot = list.vacant.back();
  list.vacant.pop_back();
  slot->reference =
      nb::weakref(object, nb::cpp_function([object, slot, &list](nb::handle /*reference*/) {
                    ++slot->deaths;
                    ++all_deaths;
                    list.living.erase(object);
                    list.vacant.push_back(slot);
                    slot->notes = ModuleNotes();
                    slot->reference.reset();
                  }));
  return *(list.living[object] = slot);
}

}  // namespace

PyWeakRef watch(PyObject* object) {
  const WatchSlot& slot = slot_of(object);
  return {&slot.deaths, slot.deaths};
}

ModuleNotes& notes_on(PyObject* module) {
  return slot_of(module).notes;
}

uint64_t deaths_so_far() {
  return all_deaths.load(std::memory_order_acquire);
}

}  // namespace simple_trace::python
