#pragma once

#include <nanobind/nanobind.h>

#include "session/hooks.h"

// The parts of PythonHooks that look into optimizers, autograd's nodes and process groups.
namespace simple_trace::python {

void with_stepping_optimizer(bool with_states,
                             const std::function<void(const SteppingOptimizer&)>& use);
bool may_an_optimizer_hold(const std::function<bool(void*)>& test);
void for_each_saved_tensor(const std::function<void(void*)>& visit);
std::vector<int> ranks_of_group(std::string_view name);
void* local_part_of(const void* object);
Symbol placements_of(const void* object);
std::vector<Replica> visible_replicas();

// With None, optimizers were made before the package could notice them.
void note_optimizer(nanobind::handle optimizer);
// torch.distributed's own tables, by process group: its name, and a dictionary keyed by its ranks.
void set_group_tables(const nanobind::dict& names, const nanobind::dict& ranks);

}  // namespace simple_trace::python
