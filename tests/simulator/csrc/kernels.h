// Every operator that computes: its arguments are checked and booked, and then the CPU's kernel runs.

#pragma once

#include <ATen/native/CPUFallback.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include <set>
#include <unordered_map>

#include "copies.h"
#include "generator.h"

namespace sim {

template <class Visit>
void each_tensor(const c10::IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef()) each_tensor(item, visit);
}

// Replaces each tensor in `value` that is on a device of type `from` with an empty one like it on `to`.
c10::IValue moved(const c10::IValue& value, c10::DeviceType from, c10::Device to) {
  if (value.isTensor() && value.toTensor().defined() && value.toTensor().device().type() == from) {
    const at::Tensor& t = value.toTensor();
    return at::empty_strided(t.sizes(), t.strides(), t.options().device(to));
  }
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, moved(list.get(i), from, to));
  return list;
}

// Appends all that the shape of a result can depend on.
void describe(const c10::IValue& value, std::string& key) {
  auto add = [&](c10::IntArrayRef numbers) {
    key.append(reinterpret_cast<const char*>(numbers.data()), 8 * numbers.size());
  };
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& t = value.toTensor();
    add({t.dim(), static_cast<int64_t>(t.scalar_type()), t.is_cpu()}), add(t.sizes()), add(t.strides());
  } else if (value.isList()) {
    for (const auto& item : value.toListRef()) describe(item, key);
  } else if (value.isInt()) {
    add(value.toInt());
  } else if (!value.isGenerator() && !value.isTensor()) {
    key += c10::str(value);
  }
  key += ';';
}

// What `op` returns on the meta device. Many meta kernels are slow Python, and a model repeats its shapes.
const std::vector<c10::IValue>& meta_results(const c10::OperatorHandle& op, const std::vector<c10::IValue>& given) {
  static auto& known = *new std::unordered_map<std::string, std::vector<c10::IValue>>;
  std::string key = op.schema().name() + op.schema().overload_name();
  for (const auto& value : given) describe(value, key);
  if (auto found = known.find(key); found != known.end()) return found->second;
  std::vector<c10::IValue> stack;
  for (const auto& value : given)
    stack.push_back(value.isGenerator() ? c10::IValue() : moved(value, kType, c10::kMeta));
  op.callBoxed(stack);
  return known[key] = stack;
}

// Gives results of the right shapes, which hold nothing. A value that the host reads is zero.
void run_hollow(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  std::vector<c10::IValue> given = torch::jit::pop(*stack, schema.arguments().size()), written;
  for (size_t i = 0; i < given.size(); ++i)
    if (auto alias = schema.arguments()[i].alias_info(); alias && alias->isWrite()) written.push_back(given[i]);
  if (schema.returns().empty()) return;
  if (schema.name() == "aten::_local_scalar_dense")
    return torch::jit::push(*stack, at::zeros({}, given[0].toTensor().scalar_type()).item());
  if (schema.name() == "aten::equal") return torch::jit::push(*stack, true);
  bool in_place = schema.returns()[0].alias_info();
  if (!in_place || !written[0].toTensor().numel()) {
    const auto& results = meta_results(op, given);
    for (size_t i = 0; i < results.size(); ++i) {
      if (in_place)
        written[i].toTensor().resize_(results[i].toTensor().sizes());
      else
        stack->push_back(moved(results[i], c10::kMeta, c10::Device(kType, current_device)));
    }
  }
  if (in_place) stack->insert(stack->end(), written.begin(), written.begin() + schema.returns().size());
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // On CUDA these make the host wait, since it needs a value or a size from the device.
  static const std::set<std::string> sized_by_values = {
      "aten::nonzero",  "aten::masked_select",       "aten::equal",
      "aten::_unique2", "aten::unique_consecutive",  "aten::unique_dim",
      "aten::bincount", "aten::_local_scalar_dense", "aten::repeat_interleave"};
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  if (in_kernel) return at::native::cpu_fallback(op, stack);
  Lock lock(mutex);
  Uncounted uncounted;
  size_t first = stack->size() - schema.arguments().size();
  double bytes = 0;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const auto& argument = schema.arguments()[i];
    int passes = 1 + (argument.alias_info() && !argument.is_out());
    each_tensor((*stack)[first + i], [&](const at::Tensor& t) { bytes += passes * bytes_of(t); });
  }
  launch(flops_of(name, torch::jit::last(stack, schema.arguments().size())), bytes);
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const auto& argument = schema.arguments()[i];
    auto& value = (*stack)[first + i];
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    each_tensor(value, [&](const at::Tensor& t) {
      bool may_be_on_host =
          (t.dim() == 0 && !writes && argument.name() != "grad_scale") || argument.name() == "indices";
      TORCH_CHECK(t.is_privateuseone() || may_be_on_host, "Expected all tensors to be on the same device, but ", name,
                  " got ", argument.name(), " on ", t.device());
      touch(t, writes, name.c_str());
    });
    if (argument.name() == "generator") {
      at::Generator generator = value.isGenerator() ? value.toGenerator() : default_generator();
      TORCH_CHECK(generator.device().type() == kType, "Expected a 'sim' device type for generator");
      value = generator.get<Generator>()->inner;
    }
  }
  if (sized_by_values.count(name)) host_waits_for(streams[current_stream]);
  if (hollow) {
    run_hollow(op, stack);
  } else {
    InKernel inside;
    at::native::cpu_fallback(op, stack);
  }
  bool has_new_results = !schema.returns().empty() && !schema.returns()[0].alias_info();
  for (const auto& result : torch::jit::last(stack, schema.returns().size()))
    each_tensor(result, [&](const at::Tensor& t) {
      touch(t, true, name.c_str());
      if (has_new_results) charge(bytes_of(t));
    });
}

// For kernels that are written in Python, such as collectives: the memory of `t`, as a CPU tensor.
at::Tensor host_view(const at::Tensor& t, bool writes, std::string op) {
  Lock lock(mutex);
  Uncounted uncounted(false);
  TORCH_CHECK(t.is_privateuseone(), op, " got a tensor on ", t.device());
  streams[current_stream].join(host);
  ++streams[current_stream].ticks[current_stream];
  static auto& names = *new std::set<std::string>;
  touch(t, writes, names.insert(op).first->c_str());
  return hollow ? at::empty(0) : on_cpu(t);
}

}  // namespace sim
