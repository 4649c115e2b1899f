"""The real loop, on a virtual clock: only the sampler, the learner and the rewards are models."""

import gc
import heapq
import math
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from ngu.batch import PromptGroup
from ngu.config import Config
from ngu.errors import NguError
from ngu.problem import Problem
from ngu.rewards import Scores
from ngu.rollout import Round, Source
from ngu.run.run import Run
from ngu.simulate.machines import Speeds, VirtualWorker
from ngu.simulate.workload import Workload
from ngu.state import State
from ngu.tally import Tally
from ngu.train import Loop

BUCKETS = {"below 3%": 0.03, "3 to 30%": 0.3, "30 to 90%": 0.9, "90% or more": math.inf}
LEAST_ROUNDS = 20_000  # for a steady state


@dataclass(frozen=True)
class Setup:
    config: Config  # its sampler says whether workers have GPUs of their own
    workers: int
    learners: int
    speeds: Speeds
    workload: Workload
    prompts: int
    # Predict the steady state: run until it has settled, and leave the first half out. Otherwise,
    # predict `config.steps` from a cold start.
    steady: bool = False


@dataclass(frozen=True)
class Prediction:
    steps: int
    seconds: float
    tokens_per_s: float  # sampled
    idle: float  # the workers' share of time with no round, and no pause
    learner_busy: float
    lag: float
    rounds_per_chain: float
    groups_per_chain: float
    composition: dict[str, dict[str, float]]  # each bucket's share of `groups` and of `tokens`


def simulate(setup: Setup) -> Prediction:
    quiet: dict[str, Any] = {"eval_every": 0, "save_every": 0, "reward_overlap": 0}
    config = replace(
        setup.config, **quiet, steps=sys.maxsize if setup.steady else setup.config.steps
    )
    if config.curriculum:
        raise NguError("a --curriculum run cannot be simulated, as its K differs by prompt")
    loop = VirtualLoop(VirtualRun(config, Cluster(setup)), setup.steady)
    gc.disable()  # nothing here makes cycles, so looking for them is wasted work
    try:
        loop.train()
    finally:
        gc.enable()
    first = len(loop.tallies) // 2 if setup.steady else 0
    return _predict(loop.tallies[first:], *(loop.readings[-1] - loop.readings[first]).tolist())


def _nothing(*_: Any) -> None:
    """In place of whatever a run would write."""


class VirtualRun:
    """What the loop asks of a `Run`."""

    difficulty, waited_s = None, 0.0
    save = save_on_the_way_out = finish = texts = _nothing
    stop = SimpleNamespace(check=_nothing)
    record = SimpleNamespace(
        **dict.fromkeys(("start_clock", "round", "completions", "step"), _nothing)
    )

    def __init__(self, config: Config, cluster: "Cluster") -> None:
        self.config, self.state, self.data = config, State(), SimpleNamespace(train=cluster.prompts)
        self.sampler = self.learner = cluster
        self.score, self.start = cluster.score, cluster.start

    def wait_for(self, scores: Scores) -> Scores:
        return scores


class VirtualLoop(Loop):
    """Keeps each step's counts and clock readings, and can stop at the steady state."""

    def __init__(self, run: VirtualRun, steady: bool) -> None:
        super().__init__(cast(Run, run))
        self.cluster, self.steady = run.sampler, steady
        self.tallies: list[Tally] = []
        self.readings = [self.cluster.reading()]

    def finish_step(self) -> None:
        self.tallies.append(self.state.closed[0].tally)
        self.readings.append(self.cluster.reading())
        super().finish_step()

    def is_over(self) -> bool:
        if not self.steady:
            return super().is_over()
        is_settled = self.state.version >= 2 * (self.config.staleness + 2)
        return is_settled and self.cluster.begun >= LEAST_ROUNDS


class Prompts:
    """Each is drawn when first read. Its one token is its row, and its answer its pass rate."""

    def __init__(self, setup: Setup, rng: random.Random) -> None:
        self.setup, self.rng, self.drawn = setup, rng, dict[int, Problem]()

    def __len__(self) -> int:
        return self.setup.prompts

    def __getitem__(self, row: int) -> Problem:
        if row not in self.drawn:
            rate = self.setup.workload.rate(self.rng)
            bucket = next(name for name, end in BUCKETS.items() if rate < end)
            self.drawn[row] = Problem(row, "", [row], rate, {}, bucket)
        return self.drawn[row]


class Cluster:
    """Both the loop's sampler and its learner. Time passes only when the loop takes a turn."""

    rounds: tuple[Round, ...] = ()  # the loop asks only to resume, and to pace its rewards

    def __init__(self, setup: Setup) -> None:
        self.setup, self.rng = setup, random.Random(setup.config.seed)
        self.prompts = Prompts(setup, self.rng)
        self.workers = [VirtualWorker[Round](setup.speeds) for _ in range(setup.workers)]
        self.loads = np.zeros(setup.workers, int)
        self.events: list[
            tuple[float, int]
        ] = []  # a heap; those that a worker has outrun are stale
        self.due = [math.inf] * setup.workers
        self.clock_s = 0.0  # the workers', which stands still while all are paused
        self.paused_s = self.learning_s = 0.0
        self.version = self.begun = 0
        self.stepping: tuple[float, Future, dict[str, float]] | None = None

    def turn(self, source: Source) -> list[Round]:
        """Deal out rounds as the real driver does. Then go on to a round's end, or the step's."""
        most = self.setup.config.worker_rounds
        while self.loads[least := int(self.loads.argmin())] < most and (round_ := source()):
            self._begin(round_, least)
        while self.events and not (self.stepping and self.stepping[0] <= self.events[0][0]):
            at_s, number = heapq.heappop(self.events)
            if at_s == self.due[number]:
                self.clock_s, finished = at_s, self.workers[number].end_next()
                self._schedule(number)
                if finished:
                    self.loads[number] -= len(finished)
                    return finished
        self._end_step()
        return []

    def reading(self) -> np.ndarray:
        """Seconds so far: in all, idle for the mean worker, and learning."""
        for worker in self.workers:
            worker.advance(self.clock_s)
        idle_s = self.clock_s - sum(worker.busy_s for worker in self.workers) / len(self.workers)
        return np.array([self.clock_s + self.paused_s, idle_s, self.learning_s])

    def score(self, problem: Problem, round_: Round) -> Scores:
        return Scores([float(self.rng.random() < problem.answer) for _ in round_.samples])

    def step(self, groups: Sequence[PromptGroup]) -> dict[str, float]:
        tokens = sum(len(member.sample.tokens) for item in groups for member in item.group.members)
        speeds = self.setup.speeds
        took_s = speeds.step_s + speeds.trained_token_s * tokens / self.setup.learners
        return {"grad_norm": 1.0, "took_s": took_s}

    @contextmanager
    def new_weights(self, version: int) -> Iterator[None]:
        yield

    def start(self, learn: Callable[[], dict[str, float]]) -> Future:
        metrics, future = learn(), Future[dict[str, float]]()
        overlaps = self.setup.config.sampler == "vllm"
        self.learning_s += metrics["took_s"]
        self.stepping = self.clock_s + metrics["took_s"] * overlaps, future, metrics
        if not overlaps:
            self.paused_s += metrics["took_s"]
            self._end_step()
        return future

    def _end_step(self) -> None:
        assert self.stepping, "the loop waits, yet nothing is under way"
        (self.clock_s, future, metrics), self.stepping = self.stepping, None
        self.paused_s += self.setup.speeds.sync_s
        self.version += 1
        future.set_result(metrics)

    def _begin(self, round_: Round, number: int) -> None:
        rate = self.prompts[round_.prompt[0]].answer
        lengths = self.setup.workload.lengths(self.rng, rate, len(round_.samples))
        for sample, length in zip(round_.samples, lengths, strict=True):
            sample.tokens = cast(list[int], range(length))  # only its length is read
        round_.version, self.begun = self.version, self.begun + 1
        self.workers[number].add(round_, lengths, self.clock_s)
        self.loads[number] += 1
        self._schedule(number)

    def _schedule(self, number: int) -> None:
        self.due[number] = at_s = self.workers[number].next_s()
        if at_s < math.inf:
            heapq.heappush(self.events, (at_s, number))


def _predict(tallies: list[Tally], seconds: float, idle_s: float, learning_s: float) -> Prediction:
    sums: Counter[str] = Counter()
    parts: dict[str, Counter[str]] = defaultdict(Counter)
    for tally in tallies:
        sums.update(tally.sums)
        for name, part in tally.composition.items():
            parts[name].update(part)
    rounds = sum(tally.rounds for tally in tallies)
    chains, totals = rounds - sums["retry"], {"groups": sums["train"], "tokens": sums["length"]}
    return Prediction(
        steps=len(tallies),
        seconds=seconds,
        tokens_per_s=sums["length"] / seconds,
        idle=max(idle_s, 0) / seconds,
        learner_busy=learning_s / seconds,
        lag=sums["lag"] / rounds,
        rounds_per_chain=rounds / chains,
        groups_per_chain=sums["train"] / chains,
        composition={
            name: {what: parts[name][what] / total for what, total in totals.items()}
            for name in BUCKETS
        },
    )
