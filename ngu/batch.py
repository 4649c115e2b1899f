"""Batch assembly: which judged rounds count towards a batch, and when it closes. Pure."""

from dataclasses import dataclass, field

from ngu.chain import Group, Verdict
from ngu.config import Config
from ngu.rollout import Round, Sample
from ngu.tally import Tally


@dataclass(frozen=True)
class PromptGroup:
    prompt: list[int]
    group: Group[Sample]


@dataclass
class Batch:
    groups: list[PromptGroup] = field(default_factory=list)
    rounds: int = 0
    filled: int = 0  # in the batch unit
    tally: Tally = field(default_factory=Tally)  # of its rounds, and of empty batches before it

    def add(self, config: Config, round_: Round, verdict: Verdict[Sample]) -> None:
        self.rounds += 1
        if verdict.group:
            self.groups.append(PromptGroup(round_.prompt, verdict.group))
            samples = [member.sample for member in verdict.chain.history]  # before downsampling
        elif config.refill:
            return
        else:
            samples = round_.samples
        self.filled += {
            "prompts": 1,
            "completions": len(samples),
            "tokens": sum(len(sample.tokens) for sample in samples),
        }[config.batch_unit]

    def is_full(self, config: Config) -> bool:
        target = {
            "prompts": config.prompts_per_batch,
            "completions": config.prompts_per_batch * config.samples_per_round,
            "tokens": config.batch_tokens,
        }[config.batch_unit]
        return self.filled >= target or self.rounds >= config.round_limit
