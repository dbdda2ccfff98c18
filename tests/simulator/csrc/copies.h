// Copies, and the host's waits for the device.
//
// A download to pinned memory arrives only once the host has waited for it, and the source of an upload must stay as it
// is until then.

#pragma once

#include <ATen/ops/from_blob.h>

#include <list>

#include "memory.h"
#include "pinned.h"

namespace sim {

struct Copy {
  at::Tensor on_host, values;
  int stream;
  int64_t tick;
  bool download;
};
auto& in_flight = *new std::list<Copy>;

// The memory of a device tensor, as a CPU tensor.
at::Tensor on_cpu(const at::Tensor& t) {
  if (!t.is_privateuseone()) return t;
  auto alias = at::from_blob(const_cast<void*>(t.const_data_ptr()), t.sizes(), t.strides(), at::dtype(t.dtype()));
  alias._set_conj(t.is_conj());
  alias._set_neg(t.is_neg());
  return alias;
}

// An alias with a version counter of its own, so that autograd does not see a download arrive.
at::Tensor unwatched(const at::Tensor& t) {
  return at::from_blob(t.data_ptr(), t.sizes(), t.strides(), [keep = t.storage()](void*) {}, at::dtype(t.dtype()));
}

void complete(const Copy& copy) {
  if (copy.download) {
    copy.on_host.copy_(copy.values);
    return;
  }
  auto now = copy.on_host.contiguous();
  if (std::memcmp(now.const_data_ptr(), copy.values.const_data_ptr(), now.nbytes()))
    faults.push_back("race: the host overwrote pinned memory before its upload had finished");
}

void host_waits_for(const Clock& clock) {
  Lock lock(mutex);
  using Keys = c10::DispatchKeySet;
  c10::impl::ExcludeDispatchKeyGuard plain(Keys(Keys::FULL) -
                                           Keys(Keys::FULL_AFTER, c10::DispatchKey::ADInplaceOrView));
  ++counts.host_waits;
  host.join(clock);
  std::erase_if(in_flight, [](const Copy& c) {
    if (c.tick > host.ticks[c.stream]) return false;
    complete(c);
    return true;
  });
}

// Completes the copies in flight that conflict with a new one on the same pinned memory.
void order_with_copies(const at::Tensor& on_host, bool writes) {
  auto [from, to] = extent(on_host);
  std::erase_if(in_flight, [&](const Copy& c) {
    auto [other_from, other_to] = extent(c.on_host);
    if (!(other_from < to && from < other_to && (writes || c.download))) return false;
    if (c.tick > streams[current_stream].ticks[c.stream])
      faults.push_back("race: two copies use the same pinned memory");
    complete(c);
    return true;
  });
}

at::Tensor copy_values(const at::Tensor& from, const at::Tensor& to) {
  on_cpu(to).copy_(on_cpu(from));
  return to;
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (!to.numel()) return to;
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  Lock lock(mutex);
  if (in_kernel) return copy_values(from, to);
  Uncounted uncounted;
  bool crosses = from.is_cpu() || to.is_cpu();
  launch(0, crosses ? 0 : bytes_of(from) + bytes_of(to));
  if (crosses) streams[current_stream].seconds += to.nbytes() / kBusBytes;
  touch(from, false, "copy_");
  touch(to, true, "copy_");
  if (crosses && non_blocking) pinned.note_copy((to.is_cpu() ? to : from).const_data_ptr(), current_stream);
  if (hollow) {
    if (from.is_cpu() && to.scalar_type() == at::kInt && to.dim() == 1 && !to.storage_offset())
      block_of(to.const_data_ptr())->uploaded = from.clone();
    if (crosses && !(non_blocking && is_pinned((to.is_cpu() ? to : from).const_data_ptr())))
      host_waits_for(streams[current_stream]);
    return to.is_cpu() && to.nbytes() < (1 << 20) ? to.zero_() : to;
  }
  if (from.is_privateuseone() == to.is_privateuseone()) return copy_values(from, to);
  bool download = to.is_cpu();
  const at::Tensor& on_host = download ? to : from;
  (download ? counts.downloaded : counts.uploaded) += on_host.nbytes();
  // CUDA converts and compacts through a pageable temporary, which makes such a copy wait.
  bool direct = is_pinned(on_host.const_data_ptr()) && on_host.is_non_overlapping_and_dense();
  if (!non_blocking || !direct) host_waits_for(streams[current_stream]);
  order_with_copies(on_host, download);
  if (non_blocking && direct) {
    auto values = on_cpu(from).clone(at::MemoryFormat::Contiguous);
    in_flight.push_back(
        {unwatched(on_host), values, current_stream, streams[current_stream].ticks[current_stream], download});
    if (download) {
      std::memset(to.data_ptr(), 0xFF, to.nbytes());
      return to;
    }
  }
  return copy_values(from, to);
}

}  // namespace sim
