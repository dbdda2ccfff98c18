// Random numbers. The device has a generator of its own, as a GPU has, and one seed gives it other values than the CPU.

#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "clocks.h"

namespace sim {

struct Generator final : c10::GeneratorImpl {
  at::Generator inner = at::detail::createCPUGenerator();
  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl(c10::Device(kType, index), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override { inner.set_current_seed(seed ^ 0x5EED); }
  uint64_t current_seed() const override { return inner.current_seed() ^ 0x5EED; }
  uint64_t seed() override { return inner.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override { inner.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return inner.getIntrusivePtr()->get_state(); }
  Generator* clone_impl() const override {
    auto copy = new Generator(device().index());
    copy->inner = inner.clone();
    return copy;
  }
};

const at::Generator& default_generator() {
  static auto& generator = *new at::Generator(at::make_generator<Generator>(0));
  return generator;
}

}  // namespace sim
