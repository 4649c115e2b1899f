// The queue of rounds to sample: the lock-free queue, plus time stamps, waiting and cancellation.
#pragma once

#include <time.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "lock_free_queue.h"
#include "waitlist.h"

namespace ngu {

// The clock of Python's time.monotonic().
inline double monotonic_s() {
  timespec now;
#ifdef __APPLE__
  clock_gettime(CLOCK_UPTIME_RAW, &now);
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  // Rounded once, from whole nanoseconds, as Python does: the two never disagree about order.
  return static_cast<double>(std::int64_t{now.tv_sec} * 1'000'000'000 + now.tv_nsec) / 1e9;
}

struct Request {
  std::int64_t chain;
  std::int64_t round;
  std::int64_t version;
  double queued_s;  // When it entered the queue, which for a blocked put is after the wait.
  double waited_s;  // From then until it was taken.
};

class PromptQueue {
 public:
  // Memory is taken up front, over 1 GB at this size, so a slip must not ask for more.
  static constexpr std::int64_t kMaxCapacity = 1 << 24;

  explicit PromptQueue(std::int64_t capacity) : requests_(checked(capacity)) {}

  bool try_put(std::int64_t chain, std::int64_t round, std::int64_t version) {
    if (!enter(chain, round, version)) return false;
    getters_.wake_one();
    return true;
  }

  std::optional<Request> try_get() {
    const auto request = leave();
    if (request) putters_.wake_one();
    return request;
  }

  // False if the deadline passes or the queue is closed first.
  bool put(std::int64_t chain, std::int64_t round, std::int64_t version, Deadline deadline) {
    bool entered = false;
    putters_.wait_until(deadline,
                        [&] { return closed() || (entered = enter(chain, round, version)); });
    if (entered) getters_.wake_one();
    return entered;
  }

  // Nothing if the deadline passes or the queue is closed first.
  std::optional<Request> get(Deadline deadline) {
    std::optional<Request> request;
    getters_.wait_until(deadline, [&] { return closed() || (request = leave()); });
    if (request) putters_.wake_one();
    return request;
  }

  // Ends every put and get, now and later. try_put and try_get go on working.
  void close() {
    closed_.store(true);  // seq_cst, with the load in closed(), as Waitlist requires.
    putters_.wake_all();
    getters_.wake_all();
  }

  bool closed() const { return closed_.load(); }
  std::int64_t capacity() const { return static_cast<std::int64_t>(requests_.capacity()); }

  // Exact when no call is in progress; otherwise off by at most one for each.
  std::int64_t size() const {
    return std::clamp<std::int64_t>(size_.load(std::memory_order_relaxed), 0, capacity());
  }

 private:
  static std::size_t checked(std::int64_t capacity) {
    if (capacity < 1 || capacity > kMaxCapacity) {
      throw std::invalid_argument("capacity must be from 1 to " + std::to_string(kMaxCapacity) +
                                  ", not " + std::to_string(capacity));
    }
    return static_cast<std::size_t>(capacity);
  }

  bool enter(std::int64_t chain, std::int64_t round, std::int64_t version) {
    if (!requests_.try_push({chain, round, version, monotonic_s(), 0.0})) return false;
    size_.fetch_add(1, std::memory_order_relaxed);
    return true;
  }

  std::optional<Request> leave() {
    auto request = requests_.try_pop();
    if (request) {
      size_.fetch_sub(1, std::memory_order_relaxed);
      request->waited_s = monotonic_s() - request->queued_s;
    }
    return request;
  }

  LockFreeQueue<Request> requests_;
  Waitlist putters_;
  Waitlist getters_;
  std::atomic<bool> closed_{false};
  // Relaxed throughout: a statistic that no decision of the queue depends on.
  alignas(kCacheLine) std::atomic<std::int64_t> size_{0};
};

}  // namespace ngu
