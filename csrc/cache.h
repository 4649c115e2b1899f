// Ways to keep cache lines from bouncing between cores, which costs more than all else in a queue.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

namespace ngu {

// x86 prefetches 64-byte lines in pairs, and Apple's lines are 128 bytes.
inline constexpr std::size_t kCacheLine = 128;

// An atomic update waits for every earlier write, so misses cannot overlap unless asked for early.
inline void prefetch_for_write(const void* address) {
#ifdef __x86_64__
  // The builtin fetches only for reading unless the build names a CPU.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

// The loser of a race stands aside, so that the winner does a run of operations on lines it owns.
// The pause is bounded and waits for no other thread. It is timed by the clock because the length
// of a pause instruction differs tenfold between CPUs.
class Backoff {
 public:
  void pause() {
    const auto end = std::chrono::steady_clock::now() + length_;
    while (std::chrono::steady_clock::now() < end) {
    }
    length_ = std::min(2 * length_, kLongest);
  }

 private:
  static constexpr std::chrono::microseconds kLongest{128};
  std::chrono::microseconds length_{8};
};

}  // namespace ngu
