// Pinned host memory, with the books of torch's allocator for it (ATen/core/CachingHostAllocator.h): a request is
// rounded up to a power of two, and a freed block stays pinned, for requests of that size only.

#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <sys/mman.h>

#include <bit>
#include <cstring>
#include <map>

#include "caching.h"

namespace sim {

struct PinnedAllocator final : at::HostAllocator {
  struct Block {
    size_t size, rounded;
    // The end of the last copy that uses it, by the cost model. Until then the block is not reused.
    double busy_until;
  };
  std::map<const char*, Block> live;
  // Freed blocks: `busy_until` by rounded size.
  std::multimap<size_t, double> cached;
  at::HostStats stats;

  Block* block_of(const void* address) {
    auto after = live.upper_bound(static_cast<const char*>(address));
    if (after == live.begin()) return nullptr;
    auto& [start, block] = *--after;
    return address < start + block.size ? &block : nullptr;
  }
  static void release(void* address);
  c10::DataPtr allocate(size_t size) override {
    Lock lock(mutex);
    bool exact = !size || size > std::min(Settings::pinned_max_round_threshold(), Settings::pinned_max_cached_size());
    size_t rounded = exact ? size : std::bit_ceil(size);
    auto [first, last] = cached.equal_range(rounded);
    auto found = std::find_if(first, last, [](auto& entry) { return entry.second <= host.seconds; });
    found == last ? stats.allocated_bytes.increase(rounded) : (void)cached.erase(found);
    auto address = static_cast<char*>(
        mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    live[address] = {size, rounded, 0};
    if (!hollow) std::memset(address, 0xFF, size);
    return {address, address, &release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
  bool note_copy(const void* address, int stream) {
    Block* block = block_of(address);
    if (block) block->busy_until = std::max(block->busy_until, streams[stream].seconds);
    return block;
  }
  bool record_event(void* address, void*, c10::Stream stream) override { return note_copy(address, stream.id()); }
  void empty_cache() override {
    Lock lock(mutex);
    std::erase_if(cached, [&](auto& entry) {
      return entry.second <= host.seconds && (stats.allocated_bytes.decrease(entry.first), true);
    });
  }
  at::HostStats get_stats() override { return stats; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override { stats.allocated_bytes.reset_peak(); }
};

auto& pinned = *new PinnedAllocator;

void PinnedAllocator::release(void* address) {
  Lock lock(mutex);
  Block block = pinned.live.extract(static_cast<char*>(address)).mapped();
  munmap(address, block.size + 1);
  if (block.rounded > Settings::pinned_max_cached_size()) return pinned.stats.allocated_bytes.decrease(block.rounded);
  pinned.cached.emplace(block.rounded, block.busy_until);
}

bool is_pinned(const void* address) {
  Lock lock(mutex);
  return pinned.block_of(address);
}

}  // namespace sim
