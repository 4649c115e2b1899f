"""What the workers and the learner were doing, and for what share of the run."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from ngu.analysis.spans import covered, elapsed, spans, union
from ngu.analysis.stored import Stored
from ngu.errors import NguError


@dataclass(frozen=True)
class WorkerTime:
    number: int
    places: np.ndarray  # of its rounds
    service_s: float
    shares: dict[str, float]  # of its time in service
    rounds_in_flight: float  # on average
    tokens: int


class Times:
    def __init__(self, run: Stored) -> None:
        if not len(rounds := run.rounds):
            raise NguError(f"{run.folder} has judged no round yet. Try again after its first step")
        self.run, self.overlaps = run, run.config.sampler == "vllm"
        self.generating = spans(rounds["started_s"], rounds["finished_s"])
        self.queued = spans(rounds["queued_s"], rounds["started_s"])
        judged = np.fmax(rounds["judged_s"], rounds["finished_s"])
        self.unjudged = spans(rounds["finished_s"], judged)

        ends, sync_s = run.column("wall_s"), run.column("sync_s")
        self.sync = spans(ends - sync_s, ends)
        self.learning = spans(ends - sync_s - run.column("learner_s"), ends - sync_s)
        self.evaluation, self.saving = run.spans("evaluation"), run.spans("save")
        self.pauses = union(self.evaluation, self.saving)

        # A round is logged when it is judged, so the very end would seem emptier than it was.
        self.last_s = float(max(judged.max(), ends.max(initial=0)))
        unlogged_s = np.quantile(judged - rounds["started_s"], 0.95) * (run.config.staleness > 0)
        self.end_s = max(self.last_s - unlogged_s, self.last_s / 2, 1e-6)
        order = np.argsort(rounds["worker"], kind="stable")
        numbers, starts = np.unique(rounds["worker"][order], return_index=True)
        places = dict(zip(numbers.tolist(), np.split(order, starts[1:]), strict=True))
        joined = {event["worker"] for event in run.events("join")}
        workers = (self._worker(n, places.get(n, order[:0])) for n in sorted(joined | set(places)))
        self.workers = [worker for worker in workers if worker.service_s]

    @property
    def shares(self) -> dict[str, float]:
        """Of all workers' time."""
        weights = [worker.service_s for worker in self.workers]
        return {
            name: float(np.average([w.shares[name] for w in self.workers], weights=weights))
            for name in self.workers[0].shares
        }

    @cached_property
    def learner_shares(self) -> dict[str, float]:
        parts = {"learning": self.learning, "sync": self.sync}
        parts["evaluation and saving"] = self.pauses
        shares = _shares(parts, spans([0], [self.end_s]))
        return shares | {"waiting": max(1 - sum(shares.values()), 0)}

    @property
    def learner_waits(self) -> np.ndarray:
        """Before each step, for its batch."""
        gaps = spans(np.r_[0, self.sync[:, 1]][:-1], self.learning[:, 0])
        before, after = elapsed(self.pauses, gaps).T
        return (gaps[:, 1] - gaps[:, 0] - (after - before)).clip(0)

    @property
    def imbalance(self) -> float:
        """The fastest worker's tokens a second over the mean."""
        rates = [worker.tokens / worker.service_s for worker in self.workers]
        return max(rates) / max(float(np.mean(rates)), 1e-9)

    @property
    def reward_wait_share(self) -> float:
        return float(np.nansum(self.run.column("reward_wait_s"))) / self.last_s

    def _worker(self, number: int, places: np.ndarray) -> WorkerTime:
        service = self._service(number, places)
        # Where several apply, the first counts.
        parts = {"sync": self.sync} | ({} if self.overlaps else {"learner's turn": self.learning})
        pauses = self.evaluation if self.overlaps else self.pauses
        parts["evaluation and saving"] = pauses
        shares = _shares(parts | {"busy": self.generating[places]}, service)
        idle = max(1 - sum(shares.values()), 0)
        if not self.overlaps:  # it stands still, rounds and all, while the loop waits for a reward
            stalled = min(max(self.reward_wait_share - idle, 0), shares["busy"])
            shares["busy"], idle = shares["busy"] - stalled, idle + stalled
        service_s = float(np.diff(service).sum())
        in_flight = float(elapsed(self.generating[places], self.end_s)) / max(service_s, 1e-9)
        counted = places[self.generating[places, 1] <= self.end_s]
        tokens = int(self.run.rounds.tokens[counted].sum())
        shares = {"busy": shares.pop("busy"), "idle": idle, **shares}
        return WorkerTime(number, places, service_s, shares, in_flight, tokens)

    def _service(self, number: int, places: np.ndarray) -> np.ndarray:
        joins, leaves = (
            [event["at_s"] for event in self.run.events(kind) if event.get("worker") == number]
            for kind in ("join", "leave")
        )
        # A stretch of the run starts anew. Where none joined in it, an embedded sampler worked.
        starts = sorted({0.0, *(event["at_s"] for event in self.run.events("start"))})
        begun = self.generating[places, 0]
        for start, end in pairwise([*starts, np.inf]):
            if (
                not any(start <= at < end for at in joins)
                and ((start <= begun) & (begun < end)).any()
            ):
                joins.append(start)
        ends = [min((at for at in leaves + starts if at > join), default=np.inf) for join in joins]
        return union(spans(joins, ends).clip(0, self.end_s))


def _shares(parts: dict[str, np.ndarray], within: np.ndarray) -> dict[str, float]:
    total, so_far = max(float(np.diff(within).sum()), 1e-9), np.zeros((0, 2))
    shares: dict[str, float] = {}
    for name, stretches in parts.items():
        so_far = np.concatenate([so_far, stretches])
        shares[name] = max(covered(so_far, within) / total - sum(shares.values()), 0)
    return shares
