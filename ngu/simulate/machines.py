"""How long the hardware takes, and workers that decode on a clock of their own."""

import heapq
import math
from dataclasses import dataclass
from itertools import count


@dataclass(frozen=True)
class Speeds:
    """In seconds."""

    decode_s: float  # a decode step, whatever its size
    sequence_s: float  # and more for each sequence in it
    step_s: float  # a learner's step, whatever its size
    trained_token_s: float  # and more for each token, on one GPU
    sync_s: float


class VirtualWorker[T]:
    """Each decode step draws a token for every sequence, so it slows down as they grow in number.

    Progress is counted in decode steps, in which a sequence's end is known from its start.
    """

    def __init__(self, speeds: Speeds) -> None:
        self.speeds, self.steps, self.at_s, self.busy_s = speeds, 0.0, 0.0, 0.0
        self.sequences: list[float] = []  # heaps, of the step at which each ends
        self.rounds: list[tuple[float, int, T]] = []
        self._order = count()

    def add(self, round_: T, lengths: list[int], now_s: float) -> None:
        self.advance(now_s)
        for length in lengths:
            heapq.heappush(self.sequences, self.steps + length)
        heapq.heappush(self.rounds, (self.steps + max(lengths), next(self._order), round_))

    def next_s(self) -> float:
        """When its next sequence ends, if nothing is added."""
        if not self.sequences:
            return math.inf
        return self.at_s + (self.sequences[0] - self.steps) * self._pace()

    def end_next(self) -> list[T]:
        """Go on to `next_s`. Returns the rounds that this completes."""
        self.advance(self.next_s())
        self.steps, finished = self.sequences[0], []
        while self.sequences and self.sequences[0] <= self.steps:
            heapq.heappop(self.sequences)
        while self.rounds and self.rounds[0][0] <= self.steps:
            finished.append(heapq.heappop(self.rounds)[2])
        return finished

    def advance(self, now_s: float) -> None:
        if self.sequences:
            self.steps += (now_s - self.at_s) / self._pace()
            self.busy_s += now_s - self.at_s
        self.at_s = now_s

    def _pace(self) -> float:
        return self.speeds.decode_s + self.speeds.sequence_s * len(self.sequences)
