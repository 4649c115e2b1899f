"""What passes between the loop and a sampler."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class Sample:
    seed: int
    tokens: list[int] = field(default_factory=list)  # a stop token included
    logps: list[float] = field(default_factory=list)  # each under the weights that drew it
    truncated: bool = False


@dataclass(eq=False)
class Round:
    """K samples of one prompt, requested together and judged together."""

    chain: int
    number: int  # within its chain, from 0
    prompt: list[int]
    samples: list[Sample]
    version: int = -1  # the sampler's, when it started generating
    worker: int = 0
    queued_s: float = 0.0  # these three are on the clock of time.monotonic()
    started_s: float = 0.0
    finished_s: float = 0.0

    def shift(self, seconds: float) -> None:
        self.queued_s += seconds
        self.started_s += seconds
        self.finished_s += seconds

    def save(self) -> dict[str, Any]:
        return vars(self) | {"samples": [vars(sample) for sample in self.samples]}

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Round":
        return cls(**{**saved, "samples": [Sample(**sample) for sample in saved["samples"]]})


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float = 1.0


EVALUATION_ROUND = 32  # the most samples in a round of an evaluation

Source = Callable[[], Round | None]  # a sampler calls it when it has room; None means no work now


class Sampler(Protocol):
    """What the loop asks of a sampler."""

    overlaps: bool  # it generates elsewhere, and so goes on while the learner trains

    @property
    def rounds(self) -> list[Round]:
        """The rounds that it has pulled and not yet returned."""

    def turn(self, source: Source) -> list[Round]:
        """Pull rounds while there is room, generate a little, and return those that are whole."""

    def new_weights(self, version: int) -> AbstractContextManager[None]:
        """The learner changes the weights inside this. Unfinished samples go on under them."""

    def aside(self, sampling: Sampling) -> AbstractContextManager[None]:
        """Inside this, turns serve other work. The rounds from before are kept for afterwards."""

    def snapshot(self) -> tuple[dict[str, Any], "Tensor"]:
        """Its unfinished work, as JSON and a tensor."""

    def restore(self, state: dict[str, Any], cache: "Tensor", version: int) -> None:
        """Take up a snapshot. The loop requests again any round that is not then in `rounds`."""


SEED_BITS = 62  # leaves room to add a token's position in an int64


def derive_seed(*key: int | str) -> int:
    """Independent random bits for each key, so that no random state needs saving."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - SEED_BITS)
