"""Draw a token from softmax(logits) by Gumbel-max, and return its log-probability with it.

B rows, V vocabulary. The draw has two levels, which together are exact: a block of the vocabulary
by its log-sum-exp, then a token inside that block. So the logits are read once, and a row needs
V / BLOCK + BLOCK random numbers instead of V. The noise is a hash of the row's key and the
candidate's number: a row's draw depends on no other row, and both versions draw the same token.
"""

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ngu.kernels.dispatch import by_device
from ngu.kernels.softmax import exponentiate_, to_logits, to_logits_torch

BLOCK = 256
BLOCKS_PER_PROGRAM = 16
# The finaliser of SplitMix64 (Steele, Lea and Flood, 2014), and its increment.
MIX_1 = tl.constexpr(0xBF58476D1CE4E5B9)
MIX_2 = tl.constexpr(0x94D049BB133111EB)
GOLDEN = tl.constexpr(0x9E3779B97F4A7C15)


def _mix_numpy(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 30)) * MIX_1.value
    x = (x ^ (x >> 27)) * MIX_2.value
    return x ^ (x >> 31)


def sample_torch(
    raw: Tensor, keys: Tensor, scale: float, cap: float | None
) -> tuple[Tensor, Tensor]:
    """raw [B, V], keys [B] int64 -> tokens [B] int64, log-probs [B] fp32."""
    logits = to_logits_torch(raw, scale, cap)
    width = min(BLOCK, raw.shape[1])
    if ragged := -raw.shape[1] % width:
        logits = F.pad(logits, (0, ragged), value=-torch.inf)
    logits = logits.unflatten(1, (-1, width))  # [B, blocks, width]
    masses = exponentiate_(logits.clone())[0][..., 0].contiguous()

    # numpy, because torch has no unsigned 64-bit arithmetic
    candidates = np.r_[:width, BLOCK : BLOCK + masses.shape[1]].astype(np.uint64)
    streams = _mix_numpy(keys.cpu().numpy().astype(np.uint64))[:, None]
    bits = _mix_numpy(streams + candidates * GOLDEN.value) >> 12
    noise = torch.from_numpy(-np.log(-np.log((bits + 0.5) / 2**52))).to(raw.device)

    rows = torch.arange(len(raw), device=raw.device)
    block = (masses + noise[:, width:]).argmax(1)
    place = (logits[rows, block] + noise[:, :width]).argmax(1)
    return block * BLOCK + place, (logits[rows, block, place] - masses.logsumexp(1)).float()


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * MIX_1
    x = (x ^ (x >> 27)) * MIX_2
    return x ^ (x >> 31)


@triton.jit
def _gumbel(stream: tl.tensor, candidate: tl.tensor) -> tl.tensor:
    """In fp64, since fp32 uniforms would cut off the tail that picks rare tokens."""
    bits = _mix(stream + candidate.to(tl.uint64) * GOLDEN) >> 12
    return -tl.log(-tl.log((bits.to(tl.float64) + 0.5) / 4503599627370496))  # 2^52


@triton.jit
def _logsumexp(logits: tl.tensor) -> tl.tensor:
    top = tl.maximum(tl.max(logits, -1, keep_dims=True), -1e30)  # finite, if all are masked
    return top + tl.log(tl.sum(tl.exp(logits - top), -1, keep_dims=True))


@triton.jit
def _block_masses(
    raw: tl.tensor,
    masses: tl.tensor,
    scale: float,
    cap: tl.constexpr,
    V: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PER_PROGRAM: tl.constexpr,
) -> None:
    """One program computes the log-sum-exp of a few blocks of one row."""
    row = tl.program_id(1).to(tl.int64)
    block = (tl.program_id(0) * PER_PROGRAM + tl.arange(0, PER_PROGRAM))[:, None]
    token = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    logits = to_logits(tl.load(raw + row * V + token, token < V, 0.0), scale, cap)
    mass = _logsumexp(tl.where(token < V, logits, -float("inf")))
    tl.store(masses + row * BLOCKS + block, mass, block < BLOCKS)


@triton.jit
def _draw(
    raw: tl.tensor,
    masses: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    logps: tl.tensor,
    scale: float,
    cap: tl.constexpr,
    V: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """One program draws one row's token."""
    row = tl.program_id(0).to(tl.int64)
    stream = _mix(tl.load(keys + row).to(tl.uint64))
    blocks = tl.arange(0, PADDED_BLOCKS)
    mass = tl.load(masses + row * BLOCKS + blocks, blocks < BLOCKS, -float("inf"))
    first = tl.argmax(mass + _gumbel(stream, BLOCK + blocks), 0) * BLOCK

    place = tl.arange(0, BLOCK)
    inside = first + place < V
    logits = to_logits(tl.load(raw + row * V + first + place, inside, 0.0), scale, cap)
    chosen = tl.argmax(tl.where(inside, logits, -float("inf")) + _gumbel(stream, place), 0)
    logp = tl.sum(tl.where(place == chosen, logits, 0.0)) - tl.sum(_logsumexp(mass))
    tl.store(tokens + row, tl.minimum(first + chosen, V - 1))  # a valid id even from NaN logits
    tl.store(logps + row, logp)


def sample_triton(
    raw: Tensor, keys: Tensor, scale: float, cap: float | None
) -> tuple[Tensor, Tensor]:
    raw = raw.contiguous()
    rows, vocabulary = raw.shape
    blocks = triton.cdiv(vocabulary, BLOCK)
    masses = raw.new_empty(rows, blocks, dtype=torch.float32)
    tokens, logps = torch.empty_like(keys), masses.new_empty(rows)
    shared = (scale, cap, vocabulary, blocks, BLOCK)
    grid = (triton.cdiv(blocks, BLOCKS_PER_PROGRAM), rows)
    _block_masses[grid](raw, masses, *shared, BLOCKS_PER_PROGRAM)
    _draw[(rows,)](
        raw, masses, keys, tokens, logps, *shared, triton.next_power_of_2(blocks), num_warps=8
    )
    return tokens, logps


sample = by_device(sample_triton, sample_torch)
