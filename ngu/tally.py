"""Counts over a stretch of judged rounds, and what they tell the user."""

from dataclasses import dataclass, field
from typing import Any

from ngu.chain import EPS, Verdict
from ngu.rewards import Scores
from ngu.rollout import Round, Sample


@dataclass
class Tally:
    sums: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    best: float | None = None  # the highest reward
    error: str | None = None  # the latest failure of a reward
    composition: dict[str, dict[str, int]] = field(default_factory=dict)  # by difficulty

    def add(self, round_: Round, scores: Scores, verdict: Verdict[Sample], lag: int) -> None:
        self._note(verdict.reason)
        self._note(verdict.decision)
        self._note("lag", lag)
        self._note("reward_timeouts", scores.timeouts)
        self._note("reward_errors", scores.error is not None)
        self.error = scores.error or self.error
        for sample, reward in zip(round_.samples, scores.rewards, strict=True):
            self._note("length", len(sample.tokens))
            self._note("truncated", sample.truncated)
            if reward is not None:
                self._note("reward", reward)
                self.best = reward if self.best is None else max(self.best, reward)
                if round_.number == 0:  # retries would bias the rate towards hard prompts
                    self._note("pass_rate", reward >= 1 - EPS)
        for name, value in scores.metrics.items():
            self._note(name if name.startswith("rewards/") else f"rewards/{name}", value)
        if verdict.decision != "retry":
            self._note("rounds_per_chain", verdict.chain.rounds)
            self._note("aged_out", verdict.chain.count - len(verdict.chain.history))
        if verdict.reason == "void" and sum(r is not None for r in scores.rewards) >= 2:
            self._note("too_late")

    def add_to(self, bucket: str, round_: Round, verdict: Verdict[Sample]) -> None:
        part = self.composition.setdefault(bucket, dict.fromkeys(_PARTS, 0))
        part["tokens"] += sum(len(sample.tokens) for sample in round_.samples)
        if verdict.group:
            part["groups"] += 1
            part["trained_samples"] += len(verdict.group.members)
        elif verdict.decision != "retry":
            part["given_up" if verdict.decision == "give_up" else verdict.reason] += 1

    def metrics(self) -> dict[str, Any]:
        means = {name: name for name in self.sums if name.startswith("rewards/")} | _MEANS
        return {
            **{
                shown: self.sums[name] / self.counts[name]
                for name, shown in means.items()
                if name in self.sums
            },
            **{shown: int(self.sums.get(name, 0)) for name, shown in _TOTALS.items()},
            "rounds": self.rounds,
            **({"composition": self.composition} if self.composition else {}),
        }

    @property
    def rounds(self) -> int:
        return self.counts.get("lag", 0)

    @property
    def tokens(self) -> int:
        return int(self.sums.get("length", 0))

    def diagnosis(self) -> str:
        """Why these rounds gave no group, and what to change."""
        shares = {
            name: self.sums.get(name, 0) / self.rounds for name in ("solved", "failed", "void")
        }
        truncated = self.sums["truncated"] / self.counts["truncated"]
        advice = {
            "solved": "The model already solves these prompts: use harder data.",
            "failed": "The model solves none of these prompts: check the reward on samples.jsonl, "
            "or use easier data.",
            "void": f"Rewards are failing: {self.error}"
            if self.error
            else "Rounds came later than --max-lag allows, or the rewards returned no scores.",
        }[max(shares, key=lambda name: shares[name])]
        if shares["failed"] > 0.5 and truncated > 0.5:
            advice = "Truncation is the likely cause: raise --max-new-tokens."
        else:
            advice = self.plateau() or advice
        return (
            f"{self.rounds} rounds in a row gave nothing to learn from: "
            + ", ".join(f"{share:.0%} {name}" for name, share in shares.items())
            + f", with {truncated:.0%} of completions truncated. {advice}"
        )

    def plateau(self) -> str | None:
        """A hint, if most rounds tie and the best reward is partial."""
        if EPS < (self.best or 0) < 1 - EPS and self.sums.get("failed", 0) > self.rounds / 2:
            return (
                f"Rounds keep tying, at {self.best:.3g} of full marks at best. "
                "If that counts as solved, lower --max-reward."
            )
        return None

    def _note(self, name: str, value: float = 1) -> None:
        self.sums[name] = self.sums.get(name, 0) + value
        self.counts[name] = self.counts.get(name, 0) + 1


_PARTS = ("groups", "trained_samples", "tokens", "solved", "given_up", "no_contrast")
_MEANS = {
    "reward": "reward",
    "pass_rate": "pass_rate",
    "length": "mean_length",
    "truncated": "truncated_share",
    "lag": "mean_lag",
    "rounds_per_chain": "rounds_per_chain",
}
_TOTALS = {
    "train": "groups",
    "solved": "solved",
    "retry": "retried",
    "give_up": "given_up",
    "no_contrast": "no_contrast",
    "void": "void",
    "too_late": "too_late",
    "aged_out": "samples_aged_out",
    "reward_errors": "reward_errors",
    "reward_timeouts": "reward_timeouts",
}
