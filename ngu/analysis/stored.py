"""Read a run folder, finished or not, without loading torch."""

import gc
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ngu.analysis.spans import spans
from ngu.chain import EPS
from ngu.config import unchecked
from ngu.difficulty import Difficulty
from ngu.errors import NguError
from ngu.run.folder import CONFIG, DIFFICULTY, FORMAT, is_run
from ngu.settings import read_settings

BLOCK_BYTES = 16 << 20
READINGS = 20_000  # of GPUs, at most


class _Round(msgspec.Struct, gc=False):
    step: int
    chain: int
    prompt: int
    round: int
    version: int
    worker: int
    queued_s: float
    started_s: float
    finished_s: float
    decision: str
    reason: str
    rewards: list[float | None]
    lengths: list[int]
    judged_s: float = np.nan  # format 1 lacks these two
    text: str | None = None


_COLUMNS = {
    **dict.fromkeys(("step", "chain", "prompt", "round", "version", "worker"), "i8"),
    **dict.fromkeys(("queued_s", "started_s", "finished_s", "judged_s"), "f8"),
    "decision": "S7",
    "reason": "S11",
}


@dataclass(frozen=True)
class Rounds:
    """rounds.jsonl as columns. R rounds, in the order judged, hold M samples."""

    columns: np.ndarray  # [R], with a field for each of `_COLUMNS`
    sizes: np.ndarray  # [R]
    rewards: np.ndarray  # [M], NaN where there is none
    lengths: np.ndarray  # [M]
    texts: dict[int, str]  # of the prompts that were retried, by row

    def __len__(self) -> int:
        return len(self.columns)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def by_round(self, values: np.ndarray, combine: np.ufunc = np.add) -> np.ndarray:
        """[M] -> [R]"""
        return combine.reduceat(values, self.sizes.cumsum() - self.sizes)

    @cached_property
    def tokens(self) -> np.ndarray:
        return self.by_round(self.lengths)

    @cached_property
    def _chains(self) -> tuple[np.ndarray, np.ndarray]:
        """The place of each chain's first round, and [R], each round's chain among them."""
        return np.unique(self["chain"], return_index=True, return_inverse=True)[1:]

    @cached_property
    def last(self) -> np.ndarray:
        """[R], the place of the newest round of each round's chain."""
        _, chains = self._chains
        newest = np.zeros(len(self), np.int64)
        np.maximum.at(newest, chains, np.arange(len(self)))
        return newest[chains]

    @cached_property
    def successes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each chain: its first round's place, and its samples that passed and were graded.

        With graded rewards, a sample also passes if its round is trained on and it is the best.
        """
        best = np.repeat(self.by_round(self.rewards, np.fmax), self.sizes)
        is_trained = np.repeat(self["decision"] == b"train", self.sizes)
        passed = self.rewards >= np.where(is_trained, best, 1) - EPS
        firsts, chains = self._chains
        counts = [self.by_round(each.astype(int)) for each in (passed, ~np.isnan(self.rewards))]
        wins, graded = (np.bincount(chains, count).astype(int) for count in counts)
        return firsts, wins, graded

    @property
    def chain_lengths(self) -> np.ndarray:
        """Rounds in each chain that has ended."""
        return self["round"][self["decision"] != b"retry"] + 1


class Stored:
    def __init__(self, folder: Path) -> None:
        self.folder, path = folder, folder / CONFIG
        if not is_run(folder):
            raise NguError(f"{folder} is not a run folder: it has no {CONFIG}")
        version = re.match(rb"# ngu run folder, format (\d+)", path.read_bytes())
        if version and int(version[1]) > FORMAT:
            raise NguError(f"{folder} has format {int(version[1])}, from a newer ngu: upgrade")
        self.config = unchecked(read_settings(path))
        # The steps are read first, so a live run's other logs reach at least as far.
        self.steps, self.evaluations = self.lines("metrics"), self.lines("eval")

    def lines(self, name: str) -> list[dict[str, Any]]:
        """By Python's own parser, which takes the NaN or half character in a user's data."""
        blocks = self._blocks(name, lambda data: list(map(json.loads, data.splitlines())))
        return list(chain.from_iterable(blocks))

    def events(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in self._events if event["kind"] == kind]

    def spans(self, kind: str) -> np.ndarray:
        events = self.events(kind)
        return spans([e["at_s"] for e in events], [e["at_s"] + e["for_s"] for e in events])

    @cached_property
    def _events(self) -> list[dict[str, Any]]:
        return self.lines("events")

    @cached_property
    def gpus(self) -> list[dict[str, Any]]:
        """Readings of the GPUs. Of a long run's, only an even spread is parsed."""
        lines = list(chain.from_iterable(self._blocks("gpus", bytes.splitlines)))
        # A prime stride, so that it does not keep landing on the same GPU.
        stride = next((p for p in (1, 11, 31, 101, 307) if len(lines) <= p * READINGS), 1009)
        try:
            return list(map(json.loads, lines[::stride]))
        except ValueError as error:
            raise NguError(f"{self.folder / 'gpus.jsonl'} is damaged: {error}") from error

    @cached_property
    def difficulty(self) -> Difficulty | None:
        path = self.folder / DIFFICULTY
        return Difficulty.read(path) if path.exists() else None

    def column(self, name: str) -> np.ndarray:
        """A metric at each step, or NaN."""
        return np.array([step.get(name) for step in self.steps], float)

    @cached_property
    def rounds(self) -> Rounds:
        columns, rewards = [np.zeros(0, list(_COLUMNS.items()))], [np.zeros(0)]
        sizes, lengths = [np.zeros(0, int)], [np.zeros(0, int)]
        texts: dict[int, str] = {}
        gc.disable()  # decoding makes many small objects and no cycles
        try:
            for block in self._blocks("rounds", msgspec.json.Decoder(_Round).decode_lines):
                rows = map(attrgetter(*_COLUMNS), block)
                columns.append(np.fromiter(rows, columns[0].dtype, len(block)))
                sizes.append(np.array([len(line.lengths) for line in block], int))
                rewards.append(np.array([r for line in block for r in line.rewards], float))
                lengths.append(np.array([n for line in block for n in line.lengths], int))
                texts |= {line.prompt: line.text for line in block if line.text}
        finally:
            gc.enable()
        join = np.concatenate
        return Rounds(join(columns), join(sizes), join(rewards), join(lengths), texts)

    def _blocks(self, name: str, parse: Callable[[bytes], list[Any]]) -> Iterator[list[Any]]:
        """A last line that is still being written is left out."""
        path = self.folder / f"{name}.jsonl"
        if not path.exists():
            return
        with path.open("rb") as file:
            while data := file.read(BLOCK_BYTES) + file.readline():
                whole = data[: data.rfind(b"\n") + 1]
                try:
                    yield parse(whole)
                except (ValueError, msgspec.MsgspecError) as error:
                    raise NguError(f"{path} is damaged: {error}") from error
                if len(whole) < len(data):
                    return
