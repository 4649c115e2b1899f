"""What goes to a reward worker for one round, and what comes back."""

from dataclasses import dataclass, field
from typing import Any

from ngu.problem import Messages


@dataclass(frozen=True)
class Submission:
    prompt: str | Messages
    answer: Any
    columns: dict[str, Any]
    texts: list[str]
    token_ids: list[list[int]]
    step: int


@dataclass(frozen=True)
class Scores:
    rewards: list[float | None]  # shares of full marks; None where no function gave a score
    error: str | None = None  # why the round is void
    timeouts: int = 0  # answers that ran the built-in grader out of time, and so are wrong
    metrics: dict[str, float] = field(default_factory=dict)  # means over the round
    tests: list[list[bool]] = field(default_factory=list)  # of each sample that reports them
