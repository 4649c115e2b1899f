// Lets threads sleep until a lock-free operation is worth trying again.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace ngu {

using Deadline = std::chrono::steady_clock::time_point;

// No wake-up is lost. A sleeper raises sleepers_ and then tests its condition; a waker changes the
// condition and then reads sleepers_. All four are seq_cst, so one of the two sees the other.
class Waitlist {
 public:
  // Calls `done` until it returns true or the deadline passes. It must not call wake_*.
  template <typename Done>
  void wait_until(Deadline deadline, Done done) {
    std::unique_lock lock(mutex_);
    sleepers_.fetch_add(1);
    changed_.wait_until(lock, deadline, done);
    sleepers_.fetch_sub(1, std::memory_order_relaxed);  // Seen late, it costs one idle wake-up.
  }

  void wake_one() {
    if (settle_sleepers()) changed_.notify_one();
  }

  void wake_all() {
    if (settle_sleepers()) changed_.notify_all();
  }

 private:
  // Whether anyone waits. Passing through the mutex lets a thread that is between its test and its
  // sleep fall asleep first, where the notification reaches it.
  bool settle_sleepers() {
    if (sleepers_.load() == 0) return false;
    const std::lock_guard lock(mutex_);
    return true;
  }

  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace ngu
