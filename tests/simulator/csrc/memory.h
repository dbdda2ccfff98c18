// Device memory, and the races on it.
//
// A freed block goes back to the stream that made it, with its history. Reuse that comes too early is then a race.

#pragma once

#include <cstring>
#include <map>

#include "caching.h"

namespace sim {

struct Access {
  const char *from, *to;
  int stream;
  int64_t tick;
  bool writes;
  const char* op;
};

// `users` has a bit for each other stream that was given to `record_stream`. Such a block is not reused.
struct Block {
  size_t size;
  int stream;
  uint64_t users = 0;
  // Its place in the caching allocator's books, while it is allocated.
  Span* span = nullptr;
  std::vector<Access> history;
  // On a hollow device, the int32 values that the host uploaded to it: attention's cost depends on its offsets.
  at::Tensor uploaded;
};

auto& blocks = *new std::map<const char*, Block>;
// Freed blocks, by stream and size.
auto& unused = *new std::map<std::pair<int, size_t>, std::vector<char*>>;

Block* block_of(const void* address) {
  auto after = blocks.upper_bound(static_cast<const char*>(address));
  if (after == blocks.begin()) return nullptr;
  auto& [start, block] = *--after;
  return address < start + block.size ? &block : nullptr;
}

std::pair<const char*, const char*> extent(const at::Tensor& t) {
  auto from = static_cast<const char*>(t.const_data_ptr());
  return {from, from + at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize())};
}

// Notes that the current stream uses `t`, and reports each conflicting use that is not known to have finished.
void touch(const at::Tensor& t, bool writes, const char* op) {
  if (!t.defined() || !t.is_privateuseone() || !t.numel()) return;
  auto [from, to] = extent(t);
  Block* block = block_of(from);
  TORCH_CHECK(block, op, " uses device memory that is not allocated");
  const Clock& now = streams[current_stream];
  for (const Access& a : block->history)
    if (a.from < to && from < a.to && (a.writes || writes) && a.tick > now.ticks[a.stream])
      faults.push_back(c10::str("race: ", op, writes ? " writes" : " reads", " on stream ", current_stream, " what ",
                                a.op, a.writes ? " writes" : " reads", " on stream ", a.stream));
  if (writes) block->uploaded.reset();
  std::erase_if(block->history, [&](const Access& a) {
    bool covered = from <= a.from && a.to <= to && (writes || (!a.writes && a.stream == current_stream));
    return covered || a.tick <= host.ticks[a.stream];
  });
  block->history.push_back({from, to, current_stream, now.ticks[current_stream], writes, op});
}

// As `torch._C._cuda_attach_out_of_memory_observer` takes them. What one frees does not save the allocation.
using Observer = void (*)(int64_t device, int64_t asked, int64_t capacity, int64_t free);
auto& observers = *new std::vector<Observer>;

Span* take_or_throw(size_t size, int stream) {
  if (Span* span = cache->take(size, stream)) return span;
  int64_t free = cache->driver_free(), allocated = cache->stats.allocated_bytes[0].current;
  int64_t idle = cache->stats.reserved_bytes[0].current - allocated;
  for (Observer observer : observers) observer(current_device, size, card.capacity, free);
  C10_THROW_ERROR(OutOfMemoryError, c10::str("sim out of memory: asked for ", size / 1e9, " GB, with ", allocated / 1e9,
                                             " allocated, ", idle / 1e9, " reserved but unallocated, and ", free / 1e9,
                                             " free"));
}

// Moves the live blocks to a new card, where they lie without holes. The peaks and counters start again.
void change_card(Card next) {
  Lock lock(mutex);
  card = next;
  card.enforced = false;
  cache = new Cache;
  for (auto& [address, block] : blocks)
    if (block.span) block.span = cache->take(block.size, block.stream);
  card = next;
}

struct Allocator final : c10::DeviceAllocator {
  static void release(void* address) {
    if (!address) return;
    Lock lock(mutex);
    Uncounted uncounted(false);
    Block& block = *block_of(address);
    cache->give(std::exchange(block.span, nullptr), block.users);
    block.uploaded.reset();
    if (!block.users) return unused[{block.stream, block.size}].push_back(static_cast<char*>(address));
    blocks.erase(static_cast<char*>(address));
    if (!hollow) std::free(address);
  }
  c10::DataPtr allocate(size_t size) override {
    Lock lock(mutex);
    Uncounted uncounted(false);
    char* address = nullptr;
    if ((size = round_up(size, kMinBlockSize))) {
      Span* span = take_or_throw(size, current_stream);
      auto& spare = unused[{current_stream, size}];
      if (spare.empty()) {
        static uintptr_t nowhere = 1ull << 52;
        spare.push_back(hollow ? reinterpret_cast<char*>(std::exchange(nowhere, nowhere + size + 512))
                               : static_cast<char*>(std::aligned_alloc(512, size)));
        blocks[spare.back()] = {size, current_stream};
      }
      address = spare.back();
      spare.pop_back();
      block_of(address)->span = span;
      if (!hollow) std::memset(address, 0xFF, size);  // NaN in every floating-point type.
    }
    return {address, address, &release, c10::Device(kType, current_device)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {
    Lock lock(mutex);
    cache->release_all();
  }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    Lock lock(mutex);
    Block* block = block_of(data.get());
    if (block && block->stream != stream.id()) block->users |= 1ull << stream.id();
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return cache->stats; }
  void resetAccumulatedStats(c10::DeviceIndex) override {
    auto& stats = cache->stats;
    stats.num_alloc_retries = stats.num_ooms = stats.num_device_alloc = stats.num_device_free = 0;
  }
  void resetPeakStats(c10::DeviceIndex) override {
    auto& stats = cache->stats;
    for (auto* of : {&stats.allocated_bytes, &stats.active_bytes, &stats.reserved_bytes, &stats.inactive_split_bytes})
      for (auto& stat : *of) stat.reset_peak();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {std::max<int64_t>(cache->driver_free(), 0), card.capacity};
  }
} allocator;

}  // namespace sim
