// The order of work: a vector clock for each stream and one for the host.
//
// Kernels run at once, and the clocks say what a GPU would have guaranteed. So a race is found on every run, and not
// only when the timing is unlucky.

#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 8, kStreams = 64;
using Lock = std::lock_guard<std::recursive_mutex>;
// State that is made with `new` is never destroyed, because tensors are still freed while the process exits.
std::recursive_mutex& mutex = *new std::recursive_mutex;

int streams_made = 0;
int streams_in_use() { return std::min(streams_made + 1, kStreams); }

// How many operations of each stream are known to have finished, and when, by the cost model.
struct Clock {
  int64_t ticks[kStreams]{};
  double seconds = 0;
  void join(const Clock& other) {
    seconds = std::max(seconds, other.seconds);
    for (int s = 0, end = streams_in_use(); s < end; ++s)
      if (other.ticks[s] > ticks[s]) ticks[s] = other.ticks[s];
  }
  bool is_known_to(const Clock& other) const {
    return std::equal(ticks, ticks + streams_in_use(), other.ticks, std::less_equal<>());
  }
};

Clock host, streams[kStreams];
thread_local int current_stream = 0;
thread_local c10::DeviceIndex current_device = 0;
thread_local bool in_kernel = false;
auto& faults = *new std::vector<std::string>;
struct {
  int64_t kernels, host_waits, uploaded, downloaded;
} counts;

Clock all_streams() {
  Clock all;
  for (const Clock& clock : streams) all.join(clock);
  return all;
}

// Marks the copies with which torch's CPU fallback moves a kernel's arguments. They are no work of the device.
struct InKernel {
  bool before = std::exchange(in_kernel, true);
  ~InKernel() { in_kernel = before; }
};

}  // namespace sim
