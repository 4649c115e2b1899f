"""Measure a run's speeds from its logs."""

import math
from dataclasses import replace

import numpy as np

from ngu.analysis.spans import elapsed, union
from ngu.analysis.times import Times
from ngu.errors import NguError
from ngu.simulate.machines import Speeds, VirtualWorker

REPLAYED = 600  # rounds
MOST_WORKERS = 4


def fit_speeds(times: Times) -> Speeds:
    run = times.run
    if len(run.steps) < 2:
        raise NguError(f"{run.folder} needs two steps before its speed can be measured")
    tokens = np.diff(run.column("trained_tokens"), prepend=0)[1:]  # the first step warms up
    learner_s = run.column("learner_s")[1:]
    per_token = np.cov(tokens, learner_s, bias=True)[0, 1] / max(tokens.var(), 1)
    per_token = float(np.clip(per_token, 0, learner_s.mean() / tokens.mean()))
    step_s = float(learner_s.mean() - per_token * tokens.mean())
    sync_s = float(run.column("sync_s")[1:].mean())
    learner = Speeds(0, 0, step_s, per_token * learners(times), sync_s)
    decode_s, sequence_s = _fit_decoding(times)
    return replace(learner, decode_s=decode_s, sequence_s=sequence_s)


def learners(times: Times) -> int:
    return [1, *(event["ranks"] for event in times.run.events("start"))][-1]


def _fit_decoding(times: Times) -> tuple[float, float]:
    """Give a few workers their first rounds again, and match the times that those took."""
    rounds = times.run.rounds
    pauses = [times.sync, *([] if times.overlaps else [times.learning, times.saving])]
    paused = union(*pauses, times.evaluation)
    moments = times.generating - elapsed(paused, times.generating)  # on the workers' own clock
    lengths = np.split(
        rounds.lengths[: rounds.sizes[:50_000].sum()], rounds.sizes[:50_000].cumsum()
    )
    workers, replays = times.workers[:MOST_WORKERS], []
    for worker in workers:
        places = worker.places[worker.places < len(lengths) - 1]
        places = places[np.argsort(moments[places, 0], kind="stable")]
        places = places[: max(REPLAYED // len(workers), round(4 * worker.rounds_in_flight))]
        if len(places):
            replays.append((moments[places], [lengths[place].tolist() for place in places]))

    def errors(decode_s: float, sequence_s: float) -> np.ndarray:
        speeds = Speeds(decode_s, sequence_s, 0, 0, 0)
        return np.concatenate([_replay(speeds, *replay) for replay in replays])

    # For each share of the time that does not depend on the load, find the scale with no bias.
    fits, scale = list[tuple[float, float, float]](), 1e-2
    load = max(float(np.mean([w.rounds_in_flight for w in workers]) * rounds.sizes.mean()), 1)
    for fixed in np.linspace(1, 0, 21).tolist():
        for _ in range(6 if fits else 20):
            missed = errors(scale * fixed, scale * (1 - fixed) / load)
            if abs(missed.mean()) < 1e-3:
                break
            scale *= math.exp(-missed.mean() * (0.3 + 0.7 * fixed))
        fits.append((float(np.abs(missed).mean()), scale * fixed, scale * (1 - fixed) / load))
    return min(fits)[1:]


def _replay(speeds: Speeds, moments: np.ndarray, lengths: list[list[int]]) -> np.ndarray:
    """The logarithm of modelled over measured time, for rounds that end before the last starts."""
    worker: VirtualWorker[int] = VirtualWorker(speeds)
    ends = np.zeros(len(moments))
    for place, start_s in enumerate([*moments[:, 0].tolist(), math.inf]):
        while (now_s := worker.next_s()) < start_s:
            ends[worker.end_next()] = now_s
        if place < len(lengths):
            worker.add(place, lengths[place], start_s)
    is_whole = moments[:, 1] <= max(moments[-1, 0], moments[:, 1].min())
    starts, finishes = moments[is_whole].T
    return np.log((ends[is_whole] - starts).clip(1e-9) / (finishes - starts).clip(1e-9))
