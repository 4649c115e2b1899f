"""Which sequences run, which wait, and what must be prefilled. Only integers.

A prompt's last token is treated as the first input of each completion. So prefill never needs
logits, and drawing a completion's first token is a decode step like any other.
"""

import time
from collections import Counter, deque
from dataclasses import dataclass, field

from ngu.rollout import Round, Sample, Source
from ngu.sampler.pages import Pages

HEADROOM_TOKENS = 64  # free cache for each running sequence, below which none is admitted


@dataclass(eq=False)
class Sequence:
    round: Round
    sample: Sample
    limit: int  # the most tokens that it may draw
    launched: int = 0  # tokens drawn or being drawn; the host hears of them late
    row: int = 0  # its row in the last decode step
    done: bool = False
    prompt_pages: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Prefill:
    """Inputs whose keys and values must be computed, from `start` within one part of a sequence."""

    sequence: Sequence
    in_prompt: bool
    start: int
    tokens: list[int]


@dataclass(frozen=True)
class Limits:
    rows: int  # sequences in a decode step
    new_tokens: int
    context: int
    stop_tokens: frozenset[int]


class Scheduler:
    def __init__(self, pages: Pages, limits: Limits) -> None:
        self.pages, self.limits = pages, limits
        self.running: list[Sequence] = []  # oldest first, so a round's samples are adjacent
        self.waiting: deque[Sequence] = deque()
        self.unfinished: Counter[Round] = Counter()

    def add(self, round_: Round) -> None:
        limit = min(self.limits.new_tokens, self.limits.context - len(round_.prompt))
        self.waiting += [Sequence(round_, sample, limit) for sample in round_.samples]
        self.unfinished[round_] = len(round_.samples)

    def plan(
        self, source: Source, version: int, steps: int
    ) -> tuple[list[Prefill], list[Sequence]]:
        """Make room for `steps` more tokens each. Returns what to prefill, then what to decode."""
        crowded = self._grow(steps)
        # A sequence that was just set aside may still have tokens on their way to the host.
        prefills = [] if crowded else self._admit(source, version, steps)
        return prefills, [s for s in self.running if s.launched < s.limit]

    def record(self, sequence: Sequence, tokens: list[int], logps: list[float]) -> None:
        """Take in drawn tokens. Those after a stop token or past the limit are dropped."""
        if sequence.done:
            return
        sample, stops = sequence.sample, self.limits.stop_tokens
        count = min(len(tokens), sequence.limit - len(sample.tokens))
        if not stops.isdisjoint(tokens):
            count = min(count, 1 + next(i for i, token in enumerate(tokens) if token in stops))
        sample.tokens += tokens[:count]
        sample.logps += logps[:count]
        stopped = sample.tokens[-1] in stops
        sample.truncated = not stopped and len(sample.tokens) == sequence.limit
        sequence.done = stopped or sample.truncated

    def retire(self) -> list[Round]:
        """Free the sequences that are done. Returns the rounds that this completes."""
        finished = []
        for sequence in [s for s in (*self.running, *self.waiting) if s.done]:
            self._release(sequence)
            self.unfinished[sequence.round] -= 1
            if not self.unfinished[sequence.round]:
                del self.unfinished[sequence.round]
                sequence.round.finished_s = time.monotonic()
                finished.append(sequence.round)
        self.running = [s for s in self.running if not s.done]
        self.waiting = deque(s for s in self.waiting if not s.done)
        return finished

    def evict(self) -> None:
        """Give up the whole cache. Sequences keep their tokens and are recomputed later."""
        while self.running:
            self._set_aside()
        self.pages.forget()

    def _grow(self, steps: int) -> bool:
        """Give running sequences their next pages, at the cost of the youngest if need be."""
        crowded = False
        for place, sequence in enumerate(self.running):
            if sequence.launched >= sequence.limit:
                continue
            short = self.pages.needed(sequence.launched + steps) - len(sequence.pages)
            if short > self.pages.free:
                self.pages.forget()
            while short > self.pages.free and place < len(self.running):
                self._set_aside()
                crowded = True
            if short > 0 and place < len(self.running):
                sequence.pages += self.pages.take(short)
        return crowded

    def _admit(self, source: Source, version: int, steps: int) -> list[Prefill]:
        prefills = []
        while len(self.running) < self.limits.rows and (self.waiting or self._pull(source)):
            sequence, pages = self.waiting[0], self.pages
            if sequence.done:  # it ended as it was evicted, and is about to be retired
                break
            round_, drawn = sequence.round, sequence.sample.tokens
            prefix, own = round_.prompt[:-1], pages.needed(len(drawn) + steps)
            found = pages.find(prefix)
            headroom = pages.needed(len(self.running) * min(HEADROOM_TOKENS, sequence.limit))
            if pages.needed(len(prefix)) - len(found) + own + headroom > pages.free:
                if not any(pages.holders[page] == 1 for page in pages.prefixes.values()):
                    break
                pages.forget()  # some prefixes are of use to no one now
                continue

            self.running.append(self.waiting.popleft())
            sequence.prompt_pages, sequence.pages = pages.extend(prefix, found), pages.take(own)
            sequence.launched = len(drawn)
            if round_.version < 0:
                round_.version, round_.started_s = version, time.monotonic()
            if (start := len(found) * pages.size) < len(prefix):
                prefills.append(Prefill(sequence, True, start, prefix[start:]))
            if drawn:
                prefills.append(Prefill(sequence, False, 0, [round_.prompt[-1], *drawn[:-1]]))
        return prefills

    def _pull(self, source: Source) -> bool:
        if round_ := source():
            self.add(round_)
        return round_ is not None

    def _set_aside(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pages.release([*sequence.prompt_pages, *sequence.pages])
        sequence.prompt_pages, sequence.pages = [], []
