"""The run as a trace in Chrome's JSON format, which ui.perfetto.dev opens."""

import heapq
import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from ngu.analysis.spans import depth
from ngu.analysis.times import Times
from ngu.profile.tokens import ROUND_NAMES, round_class
from ngu.run.folder import replace_text

LEARNER, COUNTERS, FIRST_WORKER = 1, 2, 10  # process ids
LANES = 10_000  # thread ids for each worker, since Perfetto wants them unique
COUNTER_POINTS = 2000
BLOCK = 50_000  # rounds at a time


def write_trace(times: Times, path: Path) -> None:
    head = '{"traceEvents":[\n' + ",\n".join(map(json.dumps, _others(times)))
    replace_text(path, chain([head], _rounds(times), ["\n]}\n"]))


def _others(times: Times) -> Iterator[dict]:
    names = {FIRST_WORKER + worker.number: f"worker {worker.number}" for worker in times.workers}
    for pid, name in ({LEARNER: "learner", COUNTERS: "queue and GPUs"} | names).items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    tracks = {"step": times.learning, "sync": times.sync}
    tracks |= {"evaluation": times.evaluation, "save": times.saving}
    for track, (name, stretches) in enumerate(tracks.items(), 1):
        for start, end in _micros(stretches).tolist():
            place = {"pid": LEARNER, "tid": track, "ts": start, "dur": end - start}
            yield {"ph": "X", "name": name, **place}

    def counter(name: str, at_s: float, value: float) -> dict:
        place = {"pid": COUNTERS, "ts": round(at_s * 1e6)}
        return {"ph": "C", "name": name, **place, "args": {"value": round(value, 2)}}

    edges = np.linspace(0, times.last_s, COUNTER_POINTS + 1)
    for name, stretches in (("queued", times.queued), ("unjudged", times.unjudged)):
        for at_s, value in zip(edges.tolist(), depth(stretches, edges).tolist(), strict=False):
            yield counter(f"rounds {name}", at_s, value)
    for reading in times.run.gpus:
        for name in reading.keys() - {"at_s", "gpu"}:
            yield counter(f"GPU {reading['gpu']} {name}", reading["at_s"], reading[name])


def _rounds(times: Times) -> Iterator[str]:
    """Perfetto colours a slice by its name without the digits, so the names are words."""
    rounds, moments = times.run.rounds, _micros(times.generating)
    line = (
        ',\n{"ph":"X","name":"%s","pid":%d,"tid":%d,"ts":%d,"dur":%d,'
        '"args":{"round":%d,"chain":%d,"row":%d,"tokens":%d,"decision":"%s"}}'
    )
    names, decisions = np.array(ROUND_NAMES, object), ("filter", "give_up", "retry", "train")
    codes = np.searchsorted(np.array(decisions, "S"), rounds["decision"]).clip(max=3)
    for worker in times.workers:
        order = worker.places[np.argsort(moments[worker.places, 0], kind="stable")]
        lanes = _lanes(moments[order])
        for first in range(0, len(order), BLOCK):
            part = order[first : first + BLOCK]
            chosen, (starts, ends) = rounds.columns[part], moments[part].T
            place = np.full(len(part), FIRST_WORKER + worker.number)
            track = lanes[first : first + BLOCK] + LANES * (worker.number + 1)
            columns = [names[round_class(chosen["round"])], place, track, starts, ends - starts]
            columns += [chosen["round"], chosen["chain"], chosen["prompt"], rounds.tokens[part]]
            columns.append(np.array(decisions, object)[codes[part]])
            yield "".join([line % row for row in zip(*(c.tolist() for c in columns), strict=True)])


def _lanes(moments: np.ndarray) -> np.ndarray:
    """Slices on one track may not overlap, so each takes the track that has been free longest."""
    free: list[tuple[int, int]] = []
    lanes = []
    for start, end in zip(*moments.T.tolist(), strict=True):
        if free and free[0][0] <= start:
            heapq.heapreplace(free, (end, lane := free[0][1]))
        else:
            heapq.heappush(free, (end, lane := len(free) + 1))
        lanes.append(lane)
    return np.array(lanes, int)


def _micros(stretches: np.ndarray) -> np.ndarray:
    return (stretches * 1e6).round().astype(np.int64)
