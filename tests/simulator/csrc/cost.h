// The cost model, which keeps time for each stream.
//
// The host pays a fixed price for each launch, so times repeat exactly. While `times_host` is set, it also
// pays the CPU time that it really spends outside the simulator.

#pragma once

#include <ATen/EmptyTensor.h>

#include <ctime>

#include "clocks.h"

namespace sim {

// Given by `set_costs`.
double kFlops, kMemoryBytes, kBusBytes, kKernelSeconds, kLaunchSeconds;
// A hollow device holds no values, so models of any size run on it.
bool hollow = false, times_host = false;
double left_at = 0, host_busy = 0, device_busy = 0, wire_free_at = 0;

double cpu_seconds() {
  timespec now;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

// Keeps the simulator's own CPU time out of the host's, and charges a launch in its place.
struct Uncounted {
  inline static int depth = 0;
  explicit Uncounted(bool launches = true) {
    if (depth++ || !hollow) return;
    double seconds = launches * kLaunchSeconds + (times_host ? cpu_seconds() - left_at : 0);
    host.seconds += seconds;
    host_busy += seconds;
  }
  ~Uncounted() {
    if (!--depth && times_host) left_at = cpu_seconds();
  }
};

// When each stream's last kernels end. A launch blocks the host while this many are pending.
constexpr int kQueueLength = 1024;
double queued[kStreams][kQueueLength];

// Queues one kernel on the current stream.
void launch(double flops = 0, double bytes = 0) {
  Clock& stream = streams[current_stream];
  double& slot = queued[current_stream][++stream.ticks[current_stream] % kQueueLength];
  if (hollow) host.seconds = std::max(host.seconds, slot);
  stream.join(host);
  ++counts.kernels;
  double cost = kKernelSeconds + std::max(flops / kFlops, bytes / kMemoryBytes);
  slot = stream.seconds += cost;
  device_busy += cost;
}

// Adds memory traffic to the kernel that was queued last.
void charge(double bytes) {
  streams[current_stream].seconds += bytes / kMemoryBytes;
  device_busy += bytes / kMemoryBytes;
}

double bytes_of(const at::Tensor& t) {
  return std::min<double>(t.nbytes(), at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize()));
}

double flops_of(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  bool adds = name == "aten::addmm" || name == "aten::baddbmm";
  if (!adds && name != "aten::mm" && name != "aten::bmm") return 0;
  return 2.0 * arguments[adds].toTensor().numel() * arguments[adds + 1].toTensor().size(-1);
}

}  // namespace sim
