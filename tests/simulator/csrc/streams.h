// Devices, streams and events as torch asks for them. An event is a copy of its stream's clock.

#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "generator.h"
#include "tensors.h"

namespace sim {

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::Device device, int id) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(kType, device.has_index() ? device.index() : current_device),
                       id);
  }
  c10::DeviceType type() const override { return kType; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Stream getStream(c10::Device device) const override { return stream(device, current_stream); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return stream(device, 1 + streams_made++ % (kStreams - 1));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream s) const override {
    return stream(s.device(), std::exchange(current_stream, s.id()));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  void record(void** event, const c10::Stream& s, c10::DeviceIndex, c10::EventFlag) const override {
    Lock lock(mutex);
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = streams[s.id()];
  }
  void block(void* event, const c10::Stream& s) const override {
    Lock lock(mutex);
    if (event) streams[s.id()].join(*static_cast<Clock*>(event));
  }
  // As late as can be: nothing has finished that the host has not waited for.
  bool queryEvent(void* event) const override { return !event || static_cast<Clock*>(event)->is_known_to(host); }
  bool queryStream(const c10::Stream& s) const override { return streams[s.id()].is_known_to(host); }
  void synchronizeEvent(void* event) const override {
    if (event) host_waits_for(*static_cast<Clock*>(event));
  }
  void synchronizeStream(const c10::Stream& s) const override { host_waits_for(streams[s.id()]); }
  void synchronizeDevice(c10::DeviceIndex) const override { host_waits_for(all_streams()); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& s) const override {
    allocator.recordStream(data, s);
  }
  double elapsedTime(void* from, void* to, c10::DeviceIndex) const override {
    return 1e3 * (static_cast<Clock*>(to)->seconds - static_cast<Clock*>(from)->seconds);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  void setCurrentDevice(c10::DeviceIndex index) const override { current_device = index; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(index < 0 ? current_device : index);
  }
  at::Device getDeviceFromPtr(void*) const override { return {kType, current_device}; }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

}  // namespace sim
