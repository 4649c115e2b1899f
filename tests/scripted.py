"""The real loop, rewards and run folder around a sampler that writes what a test dictates."""

import json
import random
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from ngu.rollout import Round
from tests import tiny

TOKENS = {character: token for token, character in enumerate(tiny.CHARACTERS, 2)}


def tenths(completions, **kwargs):
    """The leading digits, in tenths. `a` has no score, `b` is NaN and `c` makes it raise."""
    special = {"a": None, "b": float("nan")}
    return [special[t[0]] if t[0] in special else int(t.split()[0]) / 10 for t in completions]


def chance(rate):
    """A script whose samples are right at this rate, by their seeds."""
    return lambda round_: [
        "10" if random.Random(sample.seed).random() < rate else "0" for sample in round_.samples
    ]


def prompts(count):
    return [{"prompt": f"{row}+1=", "answer": str(row + 1)} for row in range(count)]


def lines(folder, name):
    return [json.loads(line) for line in Path(folder, f"{name}.jsonl").read_text().splitlines()]


class Sampler:
    """`script(round)` gives a round's texts, and `turns(round)` how many turns they take.

    A text that ends in a space counts as truncated.
    """

    overlaps = False

    def __init__(self, script, turns=lambda round_: 1 + round_.samples[0].seed % 3, rows=6):
        self.script, self.turns, self.rows = script, turns, rows
        self.left, self.version = {}, 0

    @property
    def rounds(self):
        return list(self.left)

    def turn(self, source):
        while len(self.left) < self.rows and (round_ := source()):
            round_.version = self.version
            self.left[round_] = self.turns(round_)
        self.left = {round_: left - 1 for round_, left in self.left.items()}
        finished = [round_ for round_, left in self.left.items() if not left]
        for round_ in finished:
            del self.left[round_]
            for sample, text in zip(round_.samples, self.script(round_), strict=True):
                sample.tokens = [TOKENS[character] for character in text]
                sample.logps, sample.truncated = [-1.0] * len(text), text.endswith(" ")
        return finished

    @contextmanager
    def new_weights(self, version):
        yield
        self.version = version

    @contextmanager
    def aside(self, sampling):
        left, self.left = self.left, {}
        try:
            yield
        finally:
            self.left = left

    def snapshot(self):
        left = [[asdict(round_), turns] for round_, turns in self.left.items()]
        return {"left": left}, torch.zeros(1)

    def restore(self, state, cache, version):
        self.version = version
        self.left = {Round.restore(round_): turns for round_, turns in state["left"]}


class Learner:
    """Keeps its batches, and has no weights."""

    def __init__(self):
        self.batches = []
        self.save = self.restore = lambda folder: None

    def step(self, groups):
        self.batches.append([item.group for item in groups])
        return {"grad_norm": 1.0}
