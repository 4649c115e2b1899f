"""The LM head, log-probs, loss and gradient of packed response tokens, without the full logits.

T tokens, H hidden, V vocabulary. For a token with log-prob l under the current weights:

    w    = min(exp(clamp(l - sampler_logp, -10, 10)), 2)        a constant: it has no gradient
    d    = clamp(l - reference_logp, -40, 40)
    loss = (-w * advantage * l + kl * (exp(-d) - 1 + d)) / batch_tokens

Each batch gets one optimiser step, so PPO's ratio is 1 and its clip never acts. The divisor is
known in advance, so the gradient is computed on the way forward, a chunk of tokens at a time: one
product makes the chunk's logits, one kernel overwrites them with their gradient, and two products
carry that to the hidden states and the weight.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ngu.kernels.dispatch import by_device
from ngu.kernels.matmul import accumulate, project
from ngu.kernels.softmax import exponentiate_, to_logits, to_logits_torch

MAX_WEIGHT = tl.constexpr(2.0)
MAX_LOG_RATIO = tl.constexpr(10.0)
MAX_DRIFT = tl.constexpr(40.0)


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [V, H]
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    def at(self, temperature: float) -> "Head":
        cap = None if self.cap is None else self.cap / temperature
        return replace(self, scale=self.scale / temperature, cap=cap)


@dataclass(frozen=True)
class Objective:
    advantages: Tensor  # [T] fp32, like the log-probs
    sampler_logp: Tensor
    reference_logp: Tensor | None
    kl: float
    batch_tokens: int

    def __getitem__(self, rows: slice) -> "Objective":
        reference = None if self.reference_logp is None else self.reference_logp[rows]
        per_token = (self.advantages[rows], self.sampler_logp[rows], reference)
        return Objective(*per_token, self.kl, self.batch_tokens)


def importance_weights(logp: Tensor, sampler_logp: Tensor) -> Tensor:
    log_ratio = (logp.detach() - sampler_logp).clamp(-MAX_LOG_RATIO.value, MAX_LOG_RATIO.value)
    return log_ratio.exp().clamp(max=MAX_WEIGHT.value)


def kl_terms(logp: Tensor, reference_logp: Tensor) -> Tensor:
    drift = (logp - reference_logp).clamp(-MAX_DRIFT.value, MAX_DRIFT.value)
    return torch.expm1(-drift) + drift


def token_losses(logp: Tensor, objective: Objective) -> Tensor:
    losses = -importance_weights(logp, objective.sampler_logp) * objective.advantages * logp
    if objective.reference_logp is not None:
        losses = losses + objective.kl * kl_terms(logp, objective.reference_logp)
    return losses / objective.batch_tokens


def chunk_loss_torch(
    raw: Tensor, targets: Tensor, head: Head, objective: Objective | None
) -> Tensor:
    """The targets' log-probs. `raw` [T, V] is overwritten: with an objective, by its gradient."""
    logits = to_logits_torch(raw, head.scale, head.cap)
    flattening = 1 - (logits / head.cap) ** 2 if head.cap and objective is not None else None
    chosen = logits.gather(1, targets[:, None])
    normaliser, mass = exponentiate_(logits)
    logp = (chosen - normaliser)[:, 0]
    if objective is not None:
        with torch.enable_grad():
            leaf = logp.detach().requires_grad_()
            (slope,) = torch.autograd.grad(token_losses(leaf, objective).sum(), leaf)
        slope = head.scale * slope[:, None]
        logits[torch.arange(len(raw)), targets] -= mass[:, 0]  # mass * (softmax - one-hot)
        if flattening is not None:
            logits *= flattening
        torch.mul(logits, -slope / mass, out=raw)
    return logp


@triton.jit
def _chunk_loss(
    raw: tl.tensor,
    targets: tl.tensor,
    logps: tl.tensor,
    scale: float,
    cap: tl.constexpr,
    advantages: tl.tensor,  # None when only log-probs are wanted
    sampler_logp: tl.tensor,
    reference_logp: tl.tensor,
    kl: float,
    per_token: float,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program computes one token: a pass for the log-sum-exp, and one for the gradient."""
    row = tl.program_id(0)
    raw += row.to(tl.int64) * V
    lane = tl.arange(0, BLOCK)
    target = tl.load(targets + row).to(tl.int32)
    target_logit = to_logits(tl.load(raw + target), scale, cap)

    top, mass = -1e30, 0.0
    for first in range(0, V, BLOCK):
        inside = first + lane < V
        logits = to_logits(tl.load(raw + first + lane, inside, 0.0), scale, cap)
        logits = tl.where(inside, logits, -float("inf"))
        new_top = tl.maximum(top, tl.max(logits))
        mass = mass * tl.exp(top - new_top) + tl.sum(tl.exp(logits - new_top))
        top = new_top
    normaliser = top + tl.log(mass)
    logp = target_logit - normaliser
    tl.store(logps + row, logp)

    if advantages is not None:
        log_ratio = tl.clamp(logp - tl.load(sampler_logp + row), -MAX_LOG_RATIO, MAX_LOG_RATIO)
        slope = -tl.minimum(tl.exp(log_ratio), MAX_WEIGHT) * tl.load(advantages + row)
        if reference_logp is not None:
            drift = logp - tl.load(reference_logp + row)
            slope += tl.where(tl.abs(drift) <= MAX_DRIFT, kl * (1 - tl.exp(-drift)), 0.0)
        slope *= per_token * scale
        tl.debug_barrier()  # every thread has read the target's logit before any overwrites it
        # Backwards, because the end of the row is the part most likely still to be in L2.
        for block in range((V - 1) // BLOCK, -1, -1):
            token = block * BLOCK + lane
            logits = to_logits(tl.load(raw + token, token < V, 0.0), scale, cap)
            grad = slope * (tl.where(token == target, 1.0, 0.0) - tl.exp(logits - normaliser))
            if cap is not None:
                grad *= 1 - (logits / cap) * (logits / cap)
            tl.store(raw + token, grad, token < V)


def chunk_loss_triton(
    raw: Tensor, targets: Tensor, head: Head, objective: Objective | None
) -> Tensor:
    tokens, vocabulary = raw.shape
    logp = raw.new_empty(tokens, dtype=torch.float32)
    terms: tuple = (None, None, None, 0.0, 0.0)
    if o := objective:
        terms = (o.advantages, o.sampler_logp, o.reference_logp, o.kl, 1 / o.batch_tokens)
    block = min(triton.next_power_of_2(vocabulary), 16384)
    warps = max(block // 1024, 4)
    _chunk_loss[(tokens,)](
        raw, targets, logp, head.scale, head.cap, *terms, vocabulary, block, num_warps=warps
    )
    return logp


chunk_loss = by_device(chunk_loss_triton, chunk_loss_torch)


@torch.no_grad()
def head_loss(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    chunk_tokens: int,
    objective: Objective | None = None,
    weight_grad: Tensor | None = None,
    bias_grad: Tensor | None = None,
) -> Tensor:
    """The log-probs [T] fp32 of `targets`.

    With an objective, `hidden` [T, H] is overwritten by its gradient, and the head's gradients are
    added to the fp32 tensors that are given for them.
    """
    if not len(hidden):
        return hidden.new_empty(0, dtype=torch.float32)
    size = triton.cdiv(len(hidden), triton.cdiv(len(hidden), chunk_tokens))  # even chunks
    logps = []
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        states = hidden[rows]
        raw = project(states, head.weight, head.bias)
        logps.append(chunk_loss(raw, targets[rows], head, objective and objective[rows]))
        if weight_grad is not None:
            accumulate(weight_grad, raw.T, states)
        if bias_grad is not None:
            bias_grad += raw.sum(0, dtype=torch.float32)
        if objective is not None:
            states.copy_(project(raw, head.weight.T))
        del raw  # before the next chunk's logits are made
    return torch.cat(logps)
