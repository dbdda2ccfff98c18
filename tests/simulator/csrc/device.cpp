// An accelerator for PyTorch that computes on the CPU and keeps CUDA's rules. This file registers it.
//
// It is the only translation unit, because each would spend most of its time on torch's headers. So the headers beside
// it hold definitions.

#include <ATen/autocast_mode.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "kernels.h"
#include "streams.h"
#include "tensors.h"

namespace sim {

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
REGISTER_HOST_ALLOCATOR(kType, &pinned)
const bool registered = (c10::SetAllocator(kType, &allocator), at::RegisterPrivateUse1HooksInterface(new Hooks), true);

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize_tensor);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("record_stream", record_stream);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  // CUDA has one kernel for each of these, where torch would otherwise loop.
  for (auto name : {"_chunk_cat.out", "split_with_sizes_copy.out", "_foreach_copy_", "_foreach_mul_.Tensor",
                    "_foreach_norm.Scalar"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&fallback>());
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", static_cast<at::Tensor (*)(const at::Tensor&, c10::IntArrayRef)>(at::native::view));
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
}

// Autocast narrows only linear layers here.
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) { KERNEL_PRIVATEUSEONE(linear, lower_precision_fp) }

// `copy_from` applies these bits itself.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { m.impl("_copy_from", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY(sim, m) {
  m.def("access(Tensor t, bool writes, str op) -> Tensor", host_view);
  m.def("generator() -> Generator?", [] { return std::optional(default_generator()); });
  m.def("make_hollow() -> ()", [] { hollow = true; });
  m.def("time_host(bool on) -> ()", [](bool on) { times_host = on, left_at = cpu_seconds(); });
  m.def("is_hollow() -> bool", [] { return hollow; });
  m.def("set_costs(float flops, float memory, float bus, float kernel, float launch) -> ()",
        [](double flops, double memory, double bus, double kernel, double launch) {
          kFlops = flops, kMemoryBytes = memory, kBusBytes = bus, kKernelSeconds = kernel, kLaunchSeconds = launch;
        });
  m.def("use_card(int capacity, bool fragments, bool enforced) -> ()",
        [](int64_t capacity, bool fragments, bool enforced) { change_card({capacity, true, fragments, enforced}); });
  // For tiny models: a card that holds only tensors, and exactly that many bytes of them. 0 lifts the limit.
  m.def("set_memory_limit(int bytes) -> ()",
        [](int64_t bytes) { change_card(bytes ? Card{bytes, false, false, true} : kDefaultCard); });
  // For what bypasses torch's allocator, and so cannot make it free its cache. Returns whether there was room.
  m.def("take_from_driver(int bytes) -> bool", [](int64_t bytes) {
    bool fits = !card.enforced || !card.has_overhead || bytes <= std::max<int64_t>(cache->driver_free(), 0);
    outside += fits * bytes;
    return fits;
  });
  m.def("observe_failures(int function) -> ()",
        [](int64_t function) { observers.push_back(reinterpret_cast<Observer>(function)); });
  m.def("pinned_bytes() -> int[]",
        [] { return std::vector<int64_t>{pinned.stats.allocated_bytes.current, pinned.stats.allocated_bytes.peak}; });
  m.def("uploaded(Tensor t) -> Tensor?", [](const at::Tensor& t) -> std::optional<at::Tensor> {
    const at::Tensor& values = block_of(t.const_data_ptr())->uploaded;
    if (!values.defined()) return std::nullopt;
    return values.as_strided(t.sizes(), t.strides(), t.storage_offset());
  });
  m.def("compute(float flops) -> ()", [](double flops) { launch(flops); });
  // All communicators share one link, in the order of launch.
  m.def("send(float seconds) -> ()", [](double seconds) {
    wire_free_at = streams[current_stream].seconds = std::max(streams[current_stream].seconds, wire_free_at) + seconds;
  });
  m.def("seconds() -> float[]", [] {
    Lock lock(mutex);
    Uncounted uncounted(false);
    return std::vector<double>{host.seconds, host_busy, device_busy};
  });
  m.def("forbid_access(int storage, str message) -> ()", [](int64_t storage, std::string message) {
    reinterpret_cast<c10::StorageImpl*>(storage)->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
  });
  m.def("take_faults() -> str[]", [] { return std::exchange(faults, {}); });
  m.def("counts() -> int[]",
        [] { return std::vector<int64_t>{counts.kernels, counts.host_waits, counts.uploaded, counts.downloaded}; });
}

}  // namespace sim
