"""One optimiser step on a batch of groups."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ngu.batch import PromptGroup
from ngu.config import Config
from ngu.hardware import repeatable, upload
from ngu.kernels.advantages import MODES, token_advantages
from ngu.kernels.loss import (
    MAX_WEIGHT,
    Objective,
    head_loss,
    importance_weights,
    kl_terms,
    token_losses,
)
from ngu.kernels.matmul import ROW_BLOCK
from ngu.learner import storage
from ngu.learner.packing import MicroBatch, Row, deal
from ngu.learner.weights import Weights
from ngu.model.base import Model, gradient_of
from ngu.model.tree import Tree
from ngu.rollout import Round


@dataclass(frozen=True)
class Budget:
    """Sizes in tokens, which change memory and speed but never the gradient."""

    micro_batch: int
    without_recompute: int  # a larger micro-batch recomputes its activations
    head_chunk: int
    whole_group: int = 0  # a micro-batch may grow to this, to save repeating a long prompt


class Learner:
    def __init__(
        self,
        config: Config,
        model: Model,
        weights: Weights,
        reference: Model | None,
        budget: Budget,
    ) -> None:
        """`reference` gives the KL term its log-probs. With LoRA it is the policy, adapter off."""
        self.config, self.model, self.weights = config, model, weights
        self.reference, self.budget = reference, budget
        self.device = weights.gradient.device

    def step(self, groups: Sequence[PromptGroup]) -> dict[str, float]:
        with torch.cuda.device_of(self.weights.gradient):  # each thread has its own current device
            # Other models' code may have ops with no repeatable version.
            with repeatable(self.device, strict=self.model.path == "fused"):
                metrics = self.backward(groups)
            grad_norm = self.weights.step(self.config.max_grad_norm)
        return {name: float(value) for name, value in metrics.items()} | {"grad_norm": grad_norm}

    def save(self, folder: Path) -> None:
        storage.save(self.weights, folder)

    def restore(self, folder: Path) -> None:
        storage.restore_optimizer(self.weights, folder)

    def backward(self, groups: Sequence[PromptGroup]) -> dict[str, Tensor]:
        """Leave the batch's gradient in `weights.gradient`. The host never waits for the device."""
        batches = deal(groups, self.budget.micro_batch, self.weights.ranks, self.budget.whole_group)
        rows = [row for batch in batches for row in batch.rows]
        targets = self._upload(chain.from_iterable(row.sample.tokens for row in rows), np.int64)
        sampler_logp = self._upload(chain.from_iterable(r.sample.logps for r in rows), np.float32)
        reference_logp = None if self.reference is None else torch.zeros_like(sampler_logp)
        advantages = self._advantages(groups, rows)
        # Every token is divided by the whole batch's count, so cutting it up changes nothing.
        objective = Objective(
            advantages, sampler_logp, reference_logp, self.config.kl, len(targets)
        )

        self.weights.gradient.zero_()
        logp, start, computed = torch.zeros_like(sampler_logp), 0, 0
        for number, batch in enumerate(batches):
            span = slice(start, start + sum(len(row.sample.tokens) for row in batch.rows))
            if number % self.weights.ranks == self.weights.rank:
                logp[span], size = self._micro_step(batch, targets[span], objective[span])
                computed += size
            start = span.stop
        packed = upload(np.array([computed]), self.device)
        for share in (logp, reference_logp, packed):
            if share is not None:
                self.weights.sum_over_ranks(share)
        return {**_measure(logp, objective), "packed_tokens": packed[0]}

    def _micro_step(
        self, batch: MicroBatch, targets: Tensor, objective: Objective
    ) -> tuple[Tensor, int]:
        """Returns the log-probs, and the tokens computed.

        An empty micro-batch runs the model all the same, since other ranks wait for this one.
        """
        inputs = [row.inputs for row in batch.rows] or [np.zeros(1, np.int64)]
        tree = Tree(inputs, self.device, multiple_of=ROW_BLOCK)
        # The state at each response token's predecessor predicts it.
        pairs = zip(tree.paths, batch.rows, strict=False)
        predictors = [path[-len(row.sample.tokens) :] for path, row in pairs]
        at = upload(np.concatenate([np.empty(0, np.int64), *predictors]), self.device)
        if objective.reference_logp is not None:
            objective.reference_logp.copy_(self._reference_logp(tree, at, targets))

        recompute = recomputing(self.model, batch.cost > self.budget.without_recompute)
        with recompute, torch.enable_grad():
            hidden = self.model(tree.tokens, tree.positions, tree).index_select(0, at)
            states = hidden.detach()  # becomes its own gradient
            head = self.model.head.at(self.config.temperature)
            # A sharded head has no total of its own. Its gradient goes to FSDP through autograd.
            loose = {
                p: torch.zeros_like(p, dtype=torch.float32)
                for p in (head.weight, head.bias)
                if p is not None and p.requires_grad and gradient_of(p) is None
            }
            totals = [loose.get(p, gradient_of(p)) for p in (head.weight, head.bias)]  # type: ignore[arg-type]
            logp = head_loss(states, head, targets, self.budget.head_chunk, objective, *totals)
            torch.autograd.backward([hidden, *loose], [states, *loose.values()])
        return logp, sum(tree.added[: len(batch.rows)])

    def _reference_logp(self, tree: Tree, at: Tensor, targets: Tensor) -> Tensor:
        model = self.reference
        assert model is not None
        with model.without_adapter() if model is self.weights.whole else contextlib.nullcontext():
            return _logps(model, tree, at, targets, self.config.temperature, self.budget.head_chunk)

    def _advantages(self, items: Sequence[PromptGroup], rows: list[Row]) -> Tensor:
        groups = [item.group for item in items]
        lengths = np.array([len(row.sample.tokens) for row in rows])
        ends = lengths.cumsum()
        spans = np.empty((len(rows), 2), np.int64)
        spans[[row.place for row in rows]] = np.stack([ends - lengths, ends], axis=1)
        return token_advantages(
            self._upload((m.reward for group in groups for m in group.members), np.float64),
            upload(np.cumsum([0, *(len(group.members) for group in groups)]), self.device),
            self._upload((group.baseline for group in groups), np.float64),
            self._upload((MODES.index(group.mode) for group in groups), np.int64),
            upload(spans, self.device),
            int(ends[-1]),
            self.config.reward_scale,
            self.config.advantage_cap,
        )

    def _upload(self, values: Iterator[float], dtype: type) -> Tensor:
        return upload(np.fromiter(values, dtype), self.device)


@torch.no_grad()
def _logps(
    model: Model, tree: Tree, at: Tensor, targets: Tensor, temperature: float, head_chunk: int
) -> Tensor:
    hidden = model(tree.tokens, tree.positions, tree)[at]
    return head_loss(hidden, model.head.at(temperature), targets, head_chunk)


def logp_gap(model: Model, round_: Round, temperature: float) -> float:
    """How far a sampler's log-probs are from the model's, on average."""
    head, samples = model.head.weight, round_.samples
    with torch.cuda.device_of(head):
        tree = Tree([np.array(round_.prompt + s.tokens[:-1]) for s in samples], head.device)
        at = np.concatenate([path[len(round_.prompt) - 1 :] for path in tree.paths])
        targets = upload(np.concatenate([sample.tokens for sample in samples]), head.device)
        ours = _logps(model, tree, upload(at, head.device), targets, temperature, 64).cpu().numpy()
    return float(np.abs(ours - np.concatenate([sample.logps for sample in samples])).mean())


@contextlib.contextmanager
def recomputing(model: Model, enabled: bool) -> Iterator[None]:
    """Have each block keep only its inputs, and run again on the way back."""
    blocks = model.blocks if enabled else ()
    for block in blocks:
        vars(block)["forward"] = partial(
            checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False
        )
    try:
        yield
    finally:
        for block in blocks:
            del vars(block)["forward"]


def _measure(logp: Tensor, objective: Objective) -> dict[str, Tensor]:
    weights = importance_weights(logp, objective.sampler_logp)
    metrics = {
        "loss": token_losses(logp, objective).sum(),
        "logp_gap": (logp - objective.sampler_logp).abs().mean(),
        "mean_logp": logp.mean(),
        "mean_weight": weights.mean(),
        "capped_weight_share": (weights >= MAX_WEIGHT.value).float().mean(),
    }
    if objective.reference_logp is not None:
        metrics["kl"] = kl_terms(logp, objective.reference_logp).mean()
    return metrics
