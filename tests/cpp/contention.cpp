// Threads race on the queues; nothing may be lost, doubled, torn or reordered.
// tests/test_queue.py builds this with ThreadSanitizer and runs one case at a time.
#include <pthread.h>
#include <signal.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "prompt_queue.h"

// The two halves of a push and of a pop, to replay interleavings that chance seldom produces.
struct ngu::RingSteps {
  IndexRing ring{4};
  std::uint64_t cells() const { return ring.size_; }
  std::uint64_t begin_push() { return ring.tail_.fetch_add(1); }
  bool finish_push(std::uint64_t ticket, std::uint64_t index) {
    return ring.try_fill(ticket, index);
  }
  std::uint64_t begin_pop() { return ring.head_.fetch_add(1); }
  std::uint64_t finish_pop(std::uint64_t ticket) { return ring.take_or_spoil(ticket); }
};

namespace {

using ngu::Request;

void require(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "not true: %s\n", claim);
  std::_Exit(1);
}

// Far enough that a lost wake-up hangs the test rather than being covered by a time-out.
ngu::Deadline never() { return std::chrono::steady_clock::now() + std::chrono::hours(1); }

struct Spinning {
  ngu::LockFreeQueue<Request> queue;
  explicit Spinning(int capacity) : queue(capacity) {}
  void put(int chain, int round, int version) {
    while (!queue.try_push({chain, round, version, 0, 0})) std::this_thread::yield();
  }
  Request get() {
    for (;; std::this_thread::yield()) {
      if (const auto request = queue.try_pop()) return *request;
    }
  }
};

struct Sleeping {
  ngu::PromptQueue queue;
  explicit Sleeping(int capacity) : queue(capacity) {}
  void put(int chain, int round, int version) {
    require(queue.try_put(chain, round, version) || queue.put(chain, round, version, never()),
            "put waits for room");
  }
  Request get() {
    auto request = queue.try_get();
    if (!request) request = queue.get(never());
    require(request.has_value(), "get waits for a request");
    return *request;
  }
};

// Stalls a thread wherever it is, at times between taking a ticket and using it, for long enough
// that the others lap the ring.
void stall(int) {
  const timespec length{0, 3'000'000};
  nanosleep(&length, nullptr);
}

template <typename Queue>
void transfer(int producers, int consumers, int capacity, int rounds) {
  Queue queue(capacity);
  std::atomic<int> unclaimed{producers * rounds};
  std::vector<std::vector<Request>> taken(consumers);
  std::vector<std::thread> threads;
  for (int chain = 0; chain < producers; ++chain) {
    threads.emplace_back([&, chain] {
      for (int round = 0; round < rounds; ++round) queue.put(chain, round, chain ^ round);
    });
  }
  // Relaxed: the test must add no ordering that would hide the queue's lack of it.
  for (int consumer = 0; consumer < consumers; ++consumer) {
    threads.emplace_back([&, consumer] {
      while (unclaimed.fetch_sub(1, std::memory_order_relaxed) > 0) {
        taken[consumer].push_back(queue.get());
      }
    });
  }
  for (std::size_t turn = 0; unclaimed.load(std::memory_order_relaxed) > 0; ++turn) {
    pthread_kill(threads[turn % threads.size()].native_handle(), SIGUSR1);
    std::this_thread::sleep_for(std::chrono::microseconds(8000 / threads.size()));
  }
  for (auto& thread : threads) thread.join();

  // As many were taken as put, so if none is doubled then none is lost.
  std::vector<bool> seen(producers * rounds);
  for (const auto& requests : taken) {
    std::vector<std::int64_t> last(producers, -1);
    for (const Request& request : requests) {
      require(request.version == (request.chain ^ request.round), "no request is torn");
      require(request.round > last.at(request.chain), "each producer's order is kept");
      last[request.chain] = request.round;
      auto was_seen = seen.at(request.chain * rounds + request.round);
      require(!was_seen, "no request is doubled");
      was_seen = true;
    }
  }
}

// Each thread pops only after it has pushed, so a linearizable queue is never found empty.
void pairs(int thread_count, int capacity, int rounds) {
  Spinning spinning(capacity);
  std::vector<std::thread> threads;
  for (int chain = 0; chain < thread_count; ++chain) {
    threads.emplace_back([&, chain] {
      for (int round = 0; round < rounds; ++round) {
        spinning.put(chain, round, 0);
        require(spinning.queue.try_pop().has_value(), "a finished push is visible to pop");
      }
    });
  }
  for (auto& thread : threads) thread.join();
  require(!spinning.queue.try_pop(), "nothing is left over");
  for (int i = 0; i < capacity; ++i) require(spinning.queue.try_push({}), "no slot has leaked");
  require(!spinning.queue.try_push({}), "no slot has appeared");
}

void close_while_waiting(int repeats) {
  for (int i = 0; i < repeats; ++i) {
    ngu::PromptQueue empty(1), full(1);
    full.try_put(0, 0, 0);
    const auto get = [&] { require(!empty.get(never()), "close ends get"); };
    const auto put = [&] { require(!full.put(0, 0, 0, never()), "close ends put"); };
    std::thread waiters[] = {std::thread(get), std::thread(put), std::thread(get),
                             std::thread(put)};
    empty.close();
    full.close();
    for (auto& waiter : waiters) waiter.join();
  }
}

void stalled_push() {
  ngu::RingSteps steps;
  const auto ticket = steps.begin_push();
  steps.ring.push(1);
  require(steps.ring.pop() == 1, "a stalled push holds up no later one");
  require(!steps.finish_push(ticket, 0), "a push cannot fill a cell that its pop has passed");
}

void stalled_pop() {
  ngu::RingSteps steps;
  steps.ring.push(0);
  const auto pop_ticket = steps.begin_pop();
  for (std::uint64_t i = 1; i < steps.cells(); ++i) {
    steps.ring.push(1);
    require(steps.ring.pop() == 1, "a stalled pop holds up no later one");
  }
  const auto push_ticket = steps.begin_push();  // The stalled pop's cell, one lap on.
  require(steps.ring.pop() == ngu::IndexRing::kNone, "a pop leaves an earlier lap's index alone");
  require(steps.finish_pop(pop_ticket) == 0, "a lapped pop still gets its index");
  require(!steps.finish_push(push_ticket, 2), "a push cannot fill an unsafe cell behind the head");
}

// The wake-up comes after the sleeper's test and before its sleep. If it is lost, this hangs.
void wake_before_sleep() {
  ngu::Waitlist waitlist;
  std::atomic<bool> tested{false}, ready{false};
  std::thread sleeper([&] {
    waitlist.wait_until(never(), [&] {
      const bool was_ready = ready.load();
      tested.store(true);
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      return was_ready;
    });
  });
  while (!tested.load()) std::this_thread::yield();
  ready.store(true);
  waitlist.wake_one();
  sleeper.join();
}

}  // namespace

int main(int argc, char** argv) {
  signal(SIGUSR1, stall);
  const std::string name = argc > 1 ? argv[1] : "";
  const auto number = [&](int i) {
    require(i + 2 < argc, "the case has all its arguments");
    return std::stoi(argv[i + 2]);
  };
  if (name == "spinning") {
    transfer<Spinning>(number(0), number(1), number(2), number(3));
  } else if (name == "sleeping") {
    transfer<Sleeping>(number(0), number(1), number(2), number(3));
  } else if (name == "pairs") {
    pairs(number(0), number(1), number(2));
  } else if (name == "stalled_push") {
    stalled_push();
  } else if (name == "stalled_pop") {
    stalled_pop();
  } else if (name == "wake_before_sleep") {
    wake_before_sleep();
  } else {
    require(name == "close", "the case is known");
    close_while_waiting(number(0));
  }
}
