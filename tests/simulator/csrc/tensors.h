// Making and resizing device tensors.

#pragma once

#include <c10/core/DeviceGuard.h>

#include "copies.h"

namespace sim {

const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<at::Device> device, std::optional<bool> pin, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(dtype));
}

void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  auto data = allocator.allocate(size);
  if (size_t kept = hollow ? 0 : std::min(size, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

void make_room(const at::Tensor& t) {
  size_t needed =
      t.numel() ? at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset()) : 0;
  if (needed > t.storage().nbytes()) resize_storage(t.storage(), needed);
}

const at::Tensor& resize_tensor(const at::Tensor& t, c10::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  if (t.sizes() != size) t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) t.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  make_room(t);
  return t;
}

at::Tensor& set_storage(at::Tensor& t, at::Storage storage, int64_t offset, c10::IntArrayRef size,
                        c10::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == t.device(), "Attempted to set the storage of a tensor on ", t.device(), " to one on ",
              storage.device());
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (stride.data() && stride.size() == size.size()) {
    impl->set_sizes_and_strides(size, stride);
  } else {
    impl->set_sizes_contiguous(size);
  }
  make_room(t);
  return t;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, resize_tensor(to, from.sizes(), std::nullopt), false);
}

void record_stream(at::Tensor& t, at::Stream stream) { allocator.recordStream(t.storage().data_ptr(), stream); }

}  // namespace sim
