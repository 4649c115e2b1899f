// A lock-free FIFO of small integers: the ring of Nikolaev, "A Scalable, Portable, and
// Memory-Efficient Lock-Free FIFO Queue" (DISC 2019). docs/queue.md gives the protocol.
//
// Memory orders. Accesses are seq_cst unless marked, for two reasons.
//  - The write that fills a cell releases, and the read that finds it filled acquires. That pair
//    hands over whatever the index refers to.
//  - Three races have each side write one word and then read another, and one side must see the
//    other's write. Acquire and release do not promise that; a single total order does.
//      push: take a ticket, fill the cell     pop: spoil the cell, read tail_
//      push: read the cell, read head_        pop: advance head_, mark the cell unsafe
//      push: fill the cell, read patience_    pop: lower patience_, read the next cell
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "cache.h"

namespace ngu {

struct RingSteps;  // Defined by the tests, to stop an operation halfway.

class IndexRing {
 public:
  // The paper's bound on fruitless pops assumes no more threads than half the cells.
  static constexpr std::uint64_t kMaxThreads = 256;
  // "No index". GCC passes a std::optional through memory here, which doubles the cost of a pop.
  static constexpr std::uint64_t kNone = ~std::uint64_t{0};

  // Holds distinct indices below `capacity`, so a push always finds room.
  explicit IndexRing(std::uint64_t capacity)
      : size_(size_for(capacity)), cells_(size_), head_(size_), tail_(size_) {
    // Tickets start on lap 1, so that every cell looks left over from lap 0.
    // Relaxed: no other thread has the ring yet.
    for (auto& cell : cells_) cell.store(safe_bit() | vacant(), std::memory_order_relaxed);
  }

  void push(std::uint64_t index) {
    while (!try_fill(tail_.fetch_add(1), index)) {
    }
    // Reading first keeps the line shared between cores while items flow.
    if (patience_.load() != full_patience()) patience_.store(full_patience());
  }

  // The oldest index, or kNone.
  std::uint64_t pop() {
    for (Backoff backoff;;) {
      std::uint64_t ticket = head_.load();
      if (is_empty_from(ticket)) return kNone;
      // The paper adds to head_ blindly. An exchange tells the loser of a race that it lost, while
      // it holds nothing that a pause would keep from others.
      if (!head_.compare_exchange_strong(ticket, ticket + 1)) {
        backoff.pause();
        continue;
      }
      if (const std::uint64_t index = take_or_spoil(ticket); index != kNone) return index;
      const std::uint64_t tail = tail_.load();
      const bool drained = tail <= ticket + 1;
      if (drained) catch_up(tail, ticket + 1);
      if (patience_.fetch_sub(1) <= 0 || drained) return kNone;
    }
  }

  // A guess, for prefetching, at what pop will return after `distance` more. May be any number.
  // Relaxed: nothing depends on its being right.
  std::uint64_t upcoming(std::uint64_t distance) {
    const std::uint64_t ticket = head_.load(std::memory_order_relaxed) + distance;
    return index_in(cell_of(ticket).load(std::memory_order_relaxed));
  }

 private:
  friend RingSteps;

  // A cell is one word: | lap | safe bit | index, or all ones when vacant |.
  // That leaves tickets 63 bits, which last three centuries at one per nanosecond.
  using Cell = std::atomic<std::uint64_t>;
  static_assert(Cell::is_always_lock_free);
  static constexpr std::uint64_t kPrefetchCells = 24;  // Three 64-byte lines ahead.

  static std::uint64_t size_for(std::uint64_t capacity) {
    std::uint64_t size = 2 * kMaxThreads;
    while (size < 2 * capacity) size *= 2;
    return size;
  }

  std::uint64_t vacant() const { return size_ - 1; }
  std::uint64_t safe_bit() const { return size_; }
  std::uint64_t index_in(std::uint64_t word) const { return word & vacant(); }
  std::uint64_t lap_in(std::uint64_t word) const { return word & ~(safe_bit() | vacant()); }
  std::uint64_t lap_of(std::uint64_t ticket) const { return (ticket & ~(size_ - 1)) << 1; }
  Cell& cell_of(std::uint64_t ticket) { return cells_[ticket & (size_ - 1)]; }

  // The paper's threshold, 3n - 1 for 2n cells: the most pops that can miss before one reaches
  // the last index pushed. Stopping there keeps pops from spoiling a push's cells for ever.
  std::int64_t full_patience() const { return static_cast<std::int64_t>(size_ / 2 * 3 - 1); }

  // Only reads, so polling an empty ring spoils no cells. False promises nothing.
  bool is_empty_from(std::uint64_t head) {
    if (patience_.load() < 0) return true;
    // Relaxed: only a hint, which spares a read of the pushers' busy line.
    if (lap_in(cell_of(head).load(std::memory_order_relaxed)) == lap_of(head)) return false;
    return tail_.load() <= head;
  }

  bool try_fill(std::uint64_t ticket, std::uint64_t index) {
    prefetch_for_write(&cell_of(ticket + kPrefetchCells));
    Cell& cell = cell_of(ticket);
    std::uint64_t word = cell.load();
    // A pop may have passed an unsafe cell without spoiling it: use it only if ours is yet to come.
    while (lap_in(word) < lap_of(ticket) && index_in(word) == vacant() &&
           ((word & safe_bit()) || head_.load() <= ticket)) {
      if (cell.compare_exchange_weak(word, lap_of(ticket) | safe_bit() | index)) return true;
    }
    return false;
  }

  // Takes the index pushed with this ticket. If it has not arrived, makes sure it never does:
  // not waiting for a stalled push is what makes the ring lock-free.
  std::uint64_t take_or_spoil(std::uint64_t ticket) {
    prefetch_for_write(&cell_of(ticket + kPrefetchCells));
    Cell& cell = cell_of(ticket);
    std::uint64_t word = cell.load();
    while (lap_in(word) < lap_of(ticket)) {
      // An index from an earlier lap belongs to a stalled pop, so its lap has to stay.
      const std::uint64_t spoiled = index_in(word) == vacant()
                                        ? lap_of(ticket) | (word & safe_bit()) | vacant()
                                        : word & ~safe_bit();
      if (cell.compare_exchange_weak(word, spoiled)) return kNone;
    }
    if (lap_in(word) != lap_of(ticket)) return kNone;
    cell.fetch_or(vacant());  // Not a store: a later lap's pop may be clearing the safe bit.
    return index_in(word);
  }

  // Moves tail_ past tickets that pops have spoiled, so that pushes need not try each one.
  void catch_up(std::uint64_t tail, std::uint64_t head) {
    while (tail < head && !tail_.compare_exchange_weak(tail, head)) {
    }
  }

  const std::uint64_t size_;
  std::vector<Cell> cells_;
  alignas(kCacheLine) std::atomic<std::uint64_t> head_;
  alignas(kCacheLine) std::atomic<std::uint64_t> tail_;
  alignas(kCacheLine) std::atomic<std::int64_t> patience_{-1};
};

}  // namespace ngu
