// The cost model, which keeps time for each stream.
//
// The host pays a fixed price for each launch, so times repeat exactly. Its real CPU time is counted apart.

#pragma once

#include <ATen/EmptyTensor.h>

#include <ctime>

#include "clocks.h"

namespace sim {

// An H100's, until `set_costs` gives others.
double kFlops = 700e12, kMemoryBytes = 2.7e12, kBusBytes = 50e9, kKernelSeconds = 2e-6, kLaunchSeconds = 4e-6;
// A hollow device holds no values, so models of any size run on it.
bool hollow = false;
double left_at = 0, host_busy = 0, device_busy = 0, wire_free_at = 0;

double cpu_seconds() {
  timespec now;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

// Keeps the simulator's own CPU time out of `host_busy`.
struct Uncounted {
  inline static int depth = 0;
  Uncounted() {
    if (depth++ || !hollow) return;
    host.seconds += kLaunchSeconds;
    host_busy += cpu_seconds() - left_at;
  }
  ~Uncounted() {
    if (!--depth && hollow) left_at = cpu_seconds();
  }
};

// Queues one kernel on the current stream.
void launch(double flops = 0, double bytes = 0) {
  Clock& stream = streams[current_stream];
  stream.join(host);
  ++stream.ticks[current_stream];
  ++counts.kernels;
  double cost = kKernelSeconds + std::max(flops / kFlops, bytes / kMemoryBytes);
  stream.seconds += cost;
  device_busy += cost;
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
