// Our queue and its peers behind one interface. Each thread talks to a queue through its own Port.
#pragma once

#include <cstdint>
#include <deque>
#include <mutex>

#include "lock_free_queue.h"

#if __has_include(<boost/lockfree/queue.hpp>)
#include <boost/lockfree/queue.hpp>
#define WITH_BOOST
#endif
#if __has_include(<concurrentqueue/concurrentqueue.h>)
#include <concurrentqueue/concurrentqueue.h>
#define WITH_MOODYCAMEL
#elif __has_include(<concurrentqueue/moodycamel/concurrentqueue.h>)
#include <concurrentqueue/moodycamel/concurrentqueue.h>
#define WITH_MOODYCAMEL
#endif
#ifdef WITH_TBB  // Set by the build, as TBB also needs its library.
#include <tbb/concurrent_queue.h>
#endif

// What a request carries when it enters.
struct Item {
  std::uint64_t chain, round, version;
  double queued_s;
};

struct Ngu {
  explicit Ngu(std::size_t capacity) : queue(capacity) {}
  ngu::LockFreeQueue<Item> queue;

  struct Port {
    Ngu& to;
    bool push(const Item& item) { return to.queue.try_push(item); }
    bool pop(Item& item) {
      const auto popped = to.queue.try_pop();
      if (popped) item = *popped;
      return popped.has_value();
    }
  };
};

struct MutexDeque {
  explicit MutexDeque(std::size_t capacity) : capacity(capacity) {}
  const std::size_t capacity;
  std::mutex mutex;
  std::deque<Item> queue;

  struct Port {
    MutexDeque& to;
    bool push(const Item& item) {
      const std::lock_guard lock(to.mutex);
      if (to.queue.size() == to.capacity) return false;
      to.queue.push_back(item);
      return true;
    }
    bool pop(Item& item) {
      const std::lock_guard lock(to.mutex);
      if (to.queue.empty()) return false;
      item = to.queue.front();
      to.queue.pop_front();
      return true;
    }
  };
};

#ifdef WITH_BOOST
struct Boost {
  explicit Boost(std::size_t capacity) : queue(capacity) {}
  boost::lockfree::queue<Item> queue;

  struct Port {
    Boost& to;
    bool push(const Item& item) { return to.queue.bounded_push(item); }
    bool pop(Item& item) { return to.queue.pop(item); }
  };
};
#endif

#ifdef WITH_MOODYCAMEL
// At its fastest: with tokens, and free to grow. Its bounded mode can starve a producer for good.
struct Moodycamel {
  explicit Moodycamel(std::size_t capacity) : queue(capacity) {}
  moodycamel::ConcurrentQueue<Item> queue;

  struct Port {
    Moodycamel& to;
    moodycamel::ProducerToken producer{to.queue};
    moodycamel::ConsumerToken consumer{to.queue};
    bool push(const Item& item) { return to.queue.enqueue(producer, item); }
    bool pop(Item& item) { return to.queue.try_dequeue(consumer, item); }
  };
};
#endif

#ifdef WITH_TBB
struct Tbb {
  explicit Tbb(std::size_t capacity) { queue.set_capacity(static_cast<std::ptrdiff_t>(capacity)); }
  tbb::concurrent_bounded_queue<Item> queue;

  struct Port {
    Tbb& to;
    bool push(const Item& item) { return to.queue.try_push(item); }
    bool pop(Item& item) { return to.queue.try_pop(item); }
  };
};
#endif
