// The books of torch's caching allocator for CUDA (c10/cuda/CUDACachingAllocator.cpp): what is reserved, and when an
// allocation fails. The addresses here are only positions in those books; memory.h holds the values.
//
// Of torch's allocator settings it follows `expandable_segments` and `large_segment_size_mb`.

#pragma once

#include <c10/core/AllocatorConfig.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <list>
#include <set>

#include "cost.h"

namespace sim {

using Settings = c10::CachingAllocator::AcceleratorAllocatorConfig;
using c10::CachingAllocator::kMinBlockSize, c10::CachingAllocator::kSmallBuffer, c10::CachingAllocator::kSmallSize;

void host_waits_for(const Clock& clock);

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

struct Card {
  int64_t capacity;
  // Whether the driver's own use (`outside`) counts, whether blocks are cached, and whether an allocation can fail.
  bool has_overhead, fragments, enforced;
};
// What cudaMemGetInfo reports as the total of an H100.
constexpr Card kDefaultCard{85'017'493'504, true, true, false};
Card card = kDefaultCard;
// Bytes that the context and NCCL have taken from the driver.
int64_t outside = 0;

// A stretch of a segment, between its neighbours there. Only an expandable segment has unmapped stretches.
struct Span {
  enum State { kUsed, kFree, kUnmapped };
  size_t at, size;
  int stream;
  bool small, expandable;
  State state;
  Span *before = nullptr, *after = nullptr;
  bool is_split() const { return before || after; }
  size_t page() const { return small ? kSmallBuffer : Settings::large_segment_size(); }
  size_t size_when_grown() const { return size + (after && after->state == kUnmapped ? after->size : 0); }
};

// Each stream has a pool for requests of up to 1 MiB and one for larger ones. No pool serves another's requests.
struct Pool {
  struct BySize {
    bool operator()(const Span* a, const Span* b) const {
      return a->size != b->size ? a->size < b->size : a->at < b->at;
    }
  };
  struct ByAddress {
    bool operator()(const Span* a, const Span* b) const { return a->at < b->at; }
  };
  std::set<Span*, BySize> free;
  std::set<Span*, ByAddress> unmapped;
};

class Cache {
 public:
  c10::CachingDeviceAllocator::DeviceStats stats;

  int64_t driver_free() const { return card.capacity - card.has_overhead * outside - stats.reserved_bytes[0].current; }

  // Null if the card is full. `size` is a multiple of 512.
  Span* take(size_t size, int stream) {
    Span wanted{0, size, stream, size <= kSmallSize, false, Span::kUsed};
    collect(false);
    Span* span = best_fit(wanted);
    if (!span) span = reserve(wanted, true);
    if (!span) {
      release_all();
      ++stats.num_alloc_retries;
      span = reserve(wanted, card.enforced);
    }
    if (!span) return ++stats.num_ooms, nullptr;
    size_t rest = span->size - size;
    if (span->small || Settings::use_expandable_segments() ? rest >= kMinBlockSize : rest > kSmallSize)
      put(cut(span, size), Span::kFree);
    count(stats.allocated_bytes, span, span->size);
    count(stats.active_bytes, span, span->size);
    return span;
  }

  // `users` has a bit for each stream given to `record_stream`. The span is not free until they reach this point.
  void give(Span* span, uint64_t users) {
    count(stats.allocated_bytes, span, -span->size);
    if (!users || !card.fragments) return recycle(span);
    Clock done;
    for (int s = 0; s < kStreams; ++s)
      if (users >> s & 1) done.join(streams[s]);
    waiting.push_back({span, done});
  }

  // Returns to the driver every segment that is wholly free, and every free page of the expandable ones.
  void release_all() {
    bool waits = !waiting.empty();
    auto frees = stats.num_device_free;
    collect(true);
    for (auto& of_stream : pools)
      for (Pool& pool : of_stream)
        for (Span* span : std::vector(pool.free.begin(), pool.free.end())) {
          if (span->expandable) {
            unmap(span);
          } else if (!span->is_split()) {
            release(withdraw(span));
          }
        }
    if (waits || stats.num_device_free > frees) host_waits_for(all_streams());  // As cudaFree does.
  }

 private:
  Pool pools[kStreams][2];
  std::list<std::pair<Span*, Clock>> waiting;
  size_t next_address = 0;

  Pool& pool_of(const Span* span) { return pools[span->stream][span->small]; }

  static void count(c10::CachingAllocator::StatArray& stat, const Span* span, int64_t change) {
    for (int kind : {0, span->small ? 1 : 2}) change > 0 ? stat[kind].increase(change) : stat[kind].decrease(-change);
  }

  // A span is out of its pool, and marked as used, while it is cut or merged.
  Span* withdraw(Span* span) {
    span->state == Span::kFree ? pool_of(span).free.erase(span) : pool_of(span).unmapped.erase(span);
    if (!span->expandable && span->is_split()) count(stats.inactive_split_bytes, span, -span->size);
    span->state = Span::kUsed;
    return span;
  }

  // Merges `span` with its neighbours in that state, and returns the result, which is in the pool.
  Span* put(Span* span, Span::State state) {
    if (span->before && span->before->state == state) span = join(withdraw(span->before), span);
    if (span->after && span->after->state == state) span = join(span, withdraw(span->after));
    span->state = state;
    state == Span::kFree ? pool_of(span).free.insert(span).second : pool_of(span).unmapped.insert(span).second;
    if (!span->expandable && span->is_split()) count(stats.inactive_split_bytes, span, span->size);
    return span;
  }

  static Span* join(Span* first, Span* second) {
    first->size += second->size;
    if ((first->after = second->after)) first->after->before = first;
    delete second;
    return first;
  }

  // Leaves `size` bytes in `span`, and returns the rest.
  static Span* cut(Span* span, size_t size) {
    auto rest = new Span(*span);
    rest->at += size, rest->size -= size, rest->before = span;
    if (rest->after) rest->after->before = rest;
    span->size = size, span->after = rest;
    return rest;
  }

  void recycle(Span* span) {
    count(stats.active_bytes, span, -span->size);
    card.fragments ? (void)put(span, Span::kFree) : release(span);
  }

  void collect(bool all) {
    for (auto entry = waiting.begin(); entry != waiting.end();) {
      if (all || (hollow ? entry->second.seconds <= host.seconds : entry->second.is_known_to(host))) {
        recycle(entry->first);
        entry = waiting.erase(entry);
      } else {
        ++entry;
      }
    }
  }

  // The smallest free span that is large enough. One that can grow counts as large as it can become.
  Span* best_fit(Span& wanted) {
    auto& free = pool_of(&wanted).free;
    auto found = free.lower_bound(&wanted);
    if (Settings::use_expandable_segments()) {
      while (found != free.end() && (*found)->expandable && std::next(found) != free.end() &&
             (*std::next(found))->size_when_grown() < (*found)->size_when_grown())
        ++found;
    } else {
      while (found != free.end() && (*found)->expandable) ++found;
    }
    return found == free.end() ? nullptr : withdraw(*found);
  }

  bool ask_driver(const Span* span, size_t size, bool may_fail) {
    if (may_fail && static_cast<int64_t>(size) > driver_free()) return false;
    count(stats.reserved_bytes, span, size);
    return ++stats.num_device_alloc;
  }

  Span* new_segment(const Span& wanted, size_t size) {
    auto segment = new Span(wanted);
    segment->at = std::exchange(next_address, next_address + round_up(size, 1 << 30)), segment->size = size;
    return segment;
  }

  Span* reserve(const Span& wanted, bool may_fail) {
    if (card.fragments && Settings::use_expandable_segments()) return grow(wanted, may_fail);
    size_t size = wanted.size;
    if (card.fragments)
      size = size < c10::CachingAllocator::kMinLargeAlloc ? wanted.page()
                                                          : round_up(size, c10::CachingAllocator::kRoundLarge);
    return ask_driver(&wanted, size, may_fail) ? new_segment(wanted, size) : nullptr;
  }

  void release(Span* segment) {
    count(stats.reserved_bytes, segment, -segment->size);
    ++stats.num_device_free;
    delete segment;
  }

  // The lowest run of free and unmapped spans that is long enough. A new segment has 9/8 of the card's addresses.
  Span* room_for(const Span& wanted) {
    for (Span* hole : pool_of(&wanted).unmapped) {
      Span* start = hole->before && hole->before->state == Span::kFree ? hole->before : hole;
      size_t room = 0;
      for (Span* span = start; span && span->state != Span::kUsed && room < wanted.size; span = span->after)
        room += span->size;
      if (room >= wanted.size) return start;
    }
    Span* segment = new_segment(wanted, round_up(std::max<size_t>(card.capacity / 8 * 9, wanted.size), wanted.page()));
    segment->expandable = true;
    segment->at = round_up(segment->at, segment->page());
    next_address += 1 << 30;
    return put(segment, Span::kUnmapped);
  }

  Span* grow(const Span& wanted, bool may_fail) {
    Span* span = room_for(wanted);
    while (span->state == Span::kUnmapped || span->size < wanted.size) {
      Span* hole = span->state == Span::kUnmapped ? span : span->after;
      size_t size = std::min(hole->size, round_up(wanted.size - (hole == span ? 0 : span->size), hole->page()));
      if (!ask_driver(hole, size, may_fail)) return nullptr;
      if (size < withdraw(hole)->size) put(cut(hole, size), Span::kUnmapped);
      span = put(hole, Span::kFree);
    }
    return withdraw(span);
  }

  // A page that a used span shares stays mapped.
  void unmap(Span* span) {
    size_t from = round_up(span->at, span->page()), to = (span->at + span->size) / span->page() * span->page();
    if (from >= to) return;
    if (to < withdraw(span)->at + span->size) put(cut(span, to - span->at), Span::kFree);
    if (Span* head = span; head->at < from) {
      span = cut(head, from - head->at);
      put(head, Span::kFree);
    }
    count(stats.reserved_bytes, span, -span->size);
    ++stats.num_device_free;
    put(span, Span::kUnmapped);
  }
};

Cache* cache = new Cache;

}  // namespace sim
