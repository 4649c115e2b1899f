// Times items through each queue. bench/test_queue.py builds this as a library and calls it.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "queues.h"

namespace {

using Clock = std::chrono::steady_clock;

// Moves `items` from each producer and returns the seconds taken, or -1 if any came out wrong.
// With `split`, odd threads produce and even ones consume; otherwise each pushes and pops in turn.
template <typename Queue>
double run(int threads, bool split, int capacity, int items) {
  Queue queue(capacity);
  std::atomic<int> ready{0};
  std::atomic<std::uint64_t> imbalance{0};
  std::vector<Clock::time_point> starts(threads), ends(threads);

  const auto work = [&](int id) {
    typename Queue::Port port{queue};
    const bool produces = !split || id % 2 == 1;
    const bool consumes = !split || id % 2 == 0;
    // Not linear, so that an item lost cannot be cancelled by others doubled.
    const auto hash = [](const Item& item) {
      const std::uint64_t mixed = (item.chain << 32 | item.round) * 0x9E3779B97F4A7C15;
      return (mixed ^ mixed >> 29) + item.version;
    };
    std::uint64_t balance = 0;

    ready.fetch_add(1);
    while (ready.load() < threads) std::this_thread::yield();
    starts[id] = Clock::now();
    for (std::uint64_t i = 0; i < static_cast<std::uint64_t>(items); ++i) {
      Item item{static_cast<std::uint64_t>(id), i, i + 1, 0.0};
      if (produces) {
        while (!port.push(item)) std::this_thread::yield();
        balance += hash(item);
      }
      if (consumes) {
        while (!port.pop(item)) std::this_thread::yield();
        balance -= hash(item);
      }
    }
    ends[id] = Clock::now();
    imbalance.fetch_add(balance);
  };

  std::vector<std::thread> pool;
  for (int id = 0; id < threads; ++id) pool.emplace_back(work, id);
  for (auto& thread : pool) thread.join();
  const std::chrono::duration<double> elapsed =
      *std::max_element(ends.begin(), ends.end()) - *std::min_element(starts.begin(), starts.end());
  return imbalance.load() == 0 ? elapsed.count() : -1;
}

}  // namespace

#define EXPORT(name, Queue)                                                        \
  extern "C" double run_##name(int threads, bool split, int capacity, int items) { \
    return run<Queue>(threads, split, capacity, items);                            \
  }

EXPORT(ngu, Ngu)
EXPORT(mutex_deque, MutexDeque)
#ifdef WITH_BOOST
EXPORT(boost, Boost)
#endif
#ifdef WITH_MOODYCAMEL
EXPORT(moodycamel, Moodycamel)
#endif
#ifdef WITH_TBB
EXPORT(tbb, Tbb)
#endif
