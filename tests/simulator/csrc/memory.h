// Device memory and pinned memory, and the races on device memory.
//
// A freed block goes back to the stream that made it, with its history. Reuse that comes too early is then a race.

#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "cost.h"

namespace sim {

struct Access {
  const char *from, *to;
  int stream;
  int64_t tick;
  bool writes;
  std::string op;
};

// `recorded` is set by `record_stream`. Such a block is not reused.
struct Block {
  size_t size;
  int stream;
  bool recorded;
  std::vector<Access> history;
};

auto& blocks = *new std::map<const char*, Block>;
// Freed blocks, by stream and size.
auto& unused = *new std::map<std::pair<int, size_t>, std::vector<char*>>;
auto& pinned = *new std::map<const char*, size_t>;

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
void touch(const at::Tensor& t, bool writes, const std::string& op) {
  if (!t.defined() || !t.is_privateuseone() || !t.numel()) return;
  auto [from, to] = extent(t);
  Block* block = block_of(from);
  TORCH_CHECK(block, op, " uses device memory that is not allocated");
  const Clock& now = streams[current_stream];
  for (const Access& a : block->history)
    if (a.from < to && from < a.to && (a.writes || writes) && a.tick > now.ticks[a.stream])
      faults.push_back(c10::str("race: ", op, writes ? " writes" : " reads", " on stream ", current_stream, " what ",
                                a.op, a.writes ? " writes" : " reads", " on stream ", a.stream));
  std::erase_if(block->history, [&](const Access& a) {
    bool covered = from <= a.from && a.to <= to && (writes || (!a.writes && a.stream == current_stream));
    return covered || a.tick <= host.ticks[a.stream];
  });
  block->history.push_back({from, to, current_stream, now.ticks[current_stream], writes, op});
}

// `set_memory_limit` lowers this, and then it is enforced too.
constexpr int64_t kCapacity = 80ll << 30;
int64_t memory_limit = 0;

struct Allocator final : c10::DeviceAllocator {
  static void release(void* address) {
    if (!address) return;
    Lock lock(mutex);
    Block& block = *block_of(address);
    counts.live -= block.size;
    if (!block.recorded) return unused[{block.stream, block.size}].push_back(static_cast<char*>(address));
    blocks.erase(static_cast<char*>(address));
    if (!hollow) std::free(address);
  }
  c10::DataPtr allocate(size_t size) override {
    Lock lock(mutex);
    char* address = nullptr;
    if ((size = (size + 511) / 512 * 512)) {
      bool fits = !memory_limit || counts.live + static_cast<int64_t>(size) <= memory_limit;
      TORCH_CHECK_WITH(OutOfMemoryError, fits, "sim out of memory: ", size, " bytes beside ", counts.live);
      auto& spare = unused[{current_stream, size}];
      if (spare.empty()) {
        static uintptr_t nowhere = 1ull << 52;
        spare.push_back(hollow ? reinterpret_cast<char*>(std::exchange(nowhere, nowhere + size + 512))
                               : static_cast<char*>(std::aligned_alloc(512, size)));
        blocks[spare.back()] = {size, current_stream, false, {}};
      }
      address = spare.back();
      spare.pop_back();
      if (!hollow) std::memset(address, 0xFF, size);  // NaN in every floating-point type.
      counts.peak = std::max(counts.peak, counts.live += size);
    }
    return {address, address, &release, c10::Device(kType, current_device)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& data, c10::Stream) override {
    Lock lock(mutex);
    if (Block* block = block_of(data.get())) block->recorded = true;
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = stats.reserved_bytes[0].current = counts.live;
    stats.allocated_bytes[0].peak = stats.reserved_bytes[0].peak = counts.peak;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override { counts.peak = counts.live; }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    int64_t total = memory_limit ? memory_limit : kCapacity;
    return {total - counts.live, total};
  }
} allocator;

struct PinnedAllocator final : c10::Allocator {
  static void release(void* address) {
    Lock lock(mutex);
    munmap(address, pinned.extract(static_cast<char*>(address)).mapped() + 1);
  }
  c10::DataPtr allocate(size_t size) override {
    Lock lock(mutex);
    auto address = static_cast<char*>(
        mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    pinned[address] = size;
    if (!hollow) std::memset(address, 0xFF, size);
    return {address, address, &release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
} pinned_allocator;

bool is_pinned(const void* address) {
  Lock lock(mutex);
  auto after = pinned.upper_bound(static_cast<const char*>(address));
  if (after == pinned.begin()) return false;
  auto& [start, size] = *--after;
  return address < start + size;
}

}  // namespace sim
