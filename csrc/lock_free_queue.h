// A bounded, lock-free, multi-producer and multi-consumer FIFO of values.
//
// Values sit in plain slots whose numbers circulate between two rings. A thread that has popped a
// number owns that slot until it pushes the number on, and the rings' release and acquire order
// one owner's accesses before the next one's. A stalled thread holds up one slot and nobody else.
#pragma once

#include <optional>
#include <type_traits>
#include <vector>

#include "index_ring.h"

namespace ngu {

template <typename T>
class LockFreeQueue {
  static_assert(std::is_trivially_copyable_v<T>, "a copy that throws would leak its slot");

 public:
  explicit LockFreeQueue(std::size_t capacity)
      : slots_(capacity), free_(capacity), filled_(capacity) {
    for (std::size_t slot = 0; slot < capacity; ++slot) free_.push(slot);
  }

  // False when every slot is filled or held by a call in progress.
  bool try_push(const T& value) {
    const auto slot = free_.pop();
    if (slot == IndexRing::kNone) return false;
    if (const auto next = free_.upcoming(kPrefetchSlots); next < capacity()) {
      prefetch_for_write(&slots_[next]);
    }
    slots_[slot] = value;
    filled_.push(slot);
    return true;
  }

  std::optional<T> try_pop() {
    const auto slot = filled_.pop();
    if (slot == IndexRing::kNone) return std::nullopt;
    const T value = slots_[slot];
    free_.push(slot);
    return value;
  }

  std::size_t capacity() const { return slots_.size(); }

 private:
  static constexpr std::uint64_t kPrefetchSlots = 6;

  std::vector<T> slots_;
  IndexRing free_;
  IndexRing filled_;
};

}  // namespace ngu
