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
from ngu.simulate.machines import Costs, Worker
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
    costs: Costs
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
    config = replace(setup.config, **quiet, **({"steps": sys.maxsize} if setup.steady else {}))
    if config.curriculum:
        raise NguError("a --curriculum run cannot be simulated, as its K differs by prompt")
    cluster, state, tallies = Cluster(setup), State(), list[Tally]()
    readings = [cluster.reading()]

    def nothing(*_: Any) -> None: ...

    def step(tally: Tally, _: dict[str, float]) -> None:
        tallies.append(tally)
        readings.append(cluster.reading())
        is_settled = len(tallies) >= 2 * (config.staleness + 2) and cluster.begun >= LEAST_ROUNDS
        if setup.steady and is_settled:
            loop.config = replace(config, steps=state.version)

    run = SimpleNamespace(
        **dict.fromkeys(("save", "save_on_the_way_out", "finish", "texts"), nothing),
        config=config,
        state=state,
        sampler=cluster,
        learner=cluster,
        data=SimpleNamespace(train=cluster.prompts),
        difficulty=None,
        score=cluster.score,
        wait_for=lambda scores: scores,
        waited_s=0,
        start=cluster.start,
        stop=SimpleNamespace(check=nothing),
        record=SimpleNamespace(step=step, round=nothing, completions=nothing, start_clock=nothing),
    )
    gc.disable()  # nothing here makes cycles, and looking for them takes a third of the time
    try:
        (loop := Loop(cast(Run, run))).train()
    finally:
        gc.enable()
    first = len(tallies) // 2 if setup.steady else 0
    return _predict(tallies[first:], *(readings[-1] - readings[first]).tolist())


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
        self.workers = [Worker[Round](setup.costs) for _ in range(setup.workers)]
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
        costs = self.setup.costs
        took_s = costs.step_s + costs.trained_token_s * tokens / self.setup.learners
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
        self.paused_s += self.setup.costs.sync_s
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
