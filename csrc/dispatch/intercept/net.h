#pragma once

namespace simple_trace::dispatch {

// The net is a RecordFunction callback for ops that arrive without the key: on threads that never
// raised it, under __torch_dispatch__, and in compiled code. Call this under process::mutex().
void set_net(bool on);

}  // namespace simple_trace::dispatch
