#include "watch.h"

#include <deque>
#include <vector>

#include "base/leaked_singleton.h"

namespace simple_trace::python {
namespace {

namespace nb = nanobind;

// A slot that serves one watched object after another. It is never freed, so any thread may read it
// without a lock.
struct Lives {
  std::atomic<uint64_t> deaths{0};
  nb::object reference;
  ModuleNotes notes;
};

struct Watchlist {
  std::deque<Lives> all;
  std::vector<Lives*> vacant;
  std::unordered_map<PyObject*, Lives*> living;
};

std::atomic<uint64_t> all_deaths{0};

Lives& lives_of(PyObject* object) {
  auto& list = leaked_singleton<Watchlist>();
  if (const auto found = list.living.find(object); found != list.living.end())
    return *found->second;
  if (list.vacant.empty()) list.vacant.push_back(&list.all.emplace_back());
  Lives* lives = list.vacant.back();
  list.vacant.pop_back();
  lives->reference =
      nb::weakref(object, nb::cpp_function([object, lives, &list](nb::handle /*reference*/) {
                    ++lives->deaths;
                    ++all_deaths;
                    list.living.erase(object);
                    list.vacant.push_back(lives);
                    lives->notes = ModuleNotes();
                    lives->reference.reset();
                  }));
  return *(list.living[object] = lives);
}

}  // namespace

Watched watch(PyObject* object) {
  const Lives& lives = lives_of(object);
  return {&lives.deaths, lives.deaths};
}

ModuleNotes& notes_on(PyObject* module) {
  return lives_of(module).notes;
}

uint64_t deaths_so_far() {
  return all_deaths.load(std::memory_order_acquire);
}

}  // namespace simple_trace::python
