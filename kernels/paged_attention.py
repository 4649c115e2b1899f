"""Attention over a paged KV cache, for decoding and for prefill. `paged_context` defines the terms.

A tile reads each key and value once for all its rows and all G query heads. Long parts are split
across programs, and all pieces are merged by their log-sum-exp.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ngu.kernels.dispatch import by_device
from ngu.kernels.paged_context import AttentionRule, Context, Part
from ngu.kernels.paged_twin import paged_attention_torch
from ngu.kernels.softmax import to_logits

PROGRAMS = 528  # four for each SM of an H100


@triton.jit(do_not_specialize=["first_piece", "pieces"])
def _attend(
    q: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    tiles: tl.tensor,
    count: tl.tensor,
    lengths: tl.tensor,
    later: tl.tensor,  # [B], the tokens between this part and each row; None if there are none
    outs: tl.tensor,  # [B, Q, pieces, D] fp32
    masses: tl.tensor,  # [B, Q, pieces] fp32
    first_piece: int,
    pieces: int,
    head_stride: int,
    scale: float,
    cap: tl.constexpr,
    WINDOW: tl.constexpr,
    K: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program computes one KV head and one split, for every num_programs-th tile."""
    head, split = tl.program_id(0), tl.program_id(2)
    keys = cache + head.to(tl.int64) * head_stride
    values = cache + (K + head).to(tl.int64) * head_stride
    m, n, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :]

    for tile in range(tl.program_id(1), tl.load(count).to(tl.int32), tl.num_programs(1)):
        row = tl.load(tiles + 3 * tile).to(tl.int32) + m // G
        live = m // G < tl.load(tiles + 3 * tile + 1)
        table = pages + tl.load(tiles + 3 * tile + 2)
        query = (row * K + head) * G + m % G
        queries = tl.load(q + query[:, None] * D + d, live[:, None] & (d < D), 0.0)
        length = tl.load(lengths + row, live, 0).to(tl.int32)
        start, end = 0, tl.max(length)
        if WINDOW is not None:
            oldest = length - WINDOW
            if later is not None:
                oldest += tl.load(later + row, live, 0).to(tl.int32)
            start = tl.maximum(tl.min(tl.where(live, oldest, end)), 0) // BLOCK_N * BLOCK_N
        share = tl.cdiv(tl.cdiv(tl.maximum(end - start, 0), BLOCK_N), tl.num_programs(2)) * BLOCK_N
        start += split * share
        end = tl.minimum(end, start + share)

        top = tl.full([BLOCK_M], -1e30, tl.float32)
        mass = tl.zeros([BLOCK_M], tl.float32)
        out = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        for first in range(start, end, BLOCK_N):
            key = first + n
            slot = tl.load(table + key // PAGE, key < end, 0) * PAGE + key % PAGE
            at, inside = slot[:, None].to(tl.int64) * D + d, (key < end)[:, None] & (d < D)
            dots = tl.dot(queries, tl.load(keys + at, inside, 0.0).T, input_precision="ieee")
            visible = key[None, :] < length[:, None]
            if WINDOW is not None:
                visible &= key[None, :] >= oldest[:, None]
            logits = tl.where(visible, to_logits(dots, scale, cap), -float("inf"))
            new_top = tl.maximum(top, tl.max(logits, 1))
            weights, fade = tl.exp(logits - new_top[:, None]), tl.exp(top - new_top)
            mass = mass * fade + tl.sum(weights, 1)
            v = tl.load(values + at, inside, 0.0)
            out = tl.dot(weights.to(v.dtype), v, out * fade[:, None], input_precision="ieee")
            top = new_top

        piece = query * pieces + first_piece + split
        mass = tl.maximum(mass, 1e-30)  # an empty piece gets an output of 0 and no weight
        tl.store(outs + piece[:, None] * D + d, out / mass[:, None], live[:, None] & (d < D))
        tl.store(masses + piece, top + tl.log(mass), live)


@triton.jit(do_not_specialize=["prompt_pieces", "pieces"])
def _merge(
    outs: tl.tensor,
    masses: tl.tensor,
    prompt_lengths: tl.tensor,
    completion_lengths: tl.tensor,
    merged: tl.tensor,
    prompt_pieces: int,
    pieces: int,
    Q: tl.constexpr,
    D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program merges the pieces of a few of one row's heads."""
    row = tl.program_id(0)
    head = (tl.program_id(1) * BLOCK_Q + tl.arange(0, BLOCK_Q))[:, None, None]
    piece, d = tl.arange(0, BLOCK_P)[None, :, None], tl.arange(0, BLOCK_D)[None, None, :]
    length = tl.where(
        piece < prompt_pieces, tl.load(prompt_lengths + row), tl.load(completion_lengths + row)
    )
    written = (length > 0) & (piece < pieces) & (head < Q)
    at = (row * Q + head) * pieces + piece
    mass = tl.load(masses + at, written, -1e30)
    weights = tl.exp(mass - tl.max(mass, 1, keep_dims=True))
    out = tl.sum(tl.load(outs + at * D + d, written & (d < D), 0.0) * weights, 1, keep_dims=True)
    out /= tl.sum(weights, 1, keep_dims=True)
    tl.store(merged + (row * Q + head) * D + d, out, (head < Q) & (d < D))


def _splits(part: Part, rows: int, kv_heads: int) -> int:
    """Enough splits to fill the GPU, none of them shorter than 128 keys at the longest length."""
    tiles = triton.cdiv(rows, min(part.tile_rows, 8))
    return max(min(PROGRAMS // (tiles * kv_heads), part.longest // 128, 16), 1)


def _tuning(block_d: int, element_bytes: int) -> dict[str, int]:
    block_n = min(max(16384 // (block_d * element_bytes), 16), 64)
    return {"BLOCK_N": block_n, "BLOCK_D": block_d, "num_warps": 4, "num_stages": 3}


def paged_attention_triton(
    q: Tensor, cache: Tensor, context: Context, scores: AttentionRule
) -> Tensor:
    q = q.contiguous()
    rows, heads, size = q.shape
    kv_heads = len(cache) // 2
    group, block_d = heads // kv_heads, max(triton.next_power_of_2(size), 16)
    parts = (context.prompt, context.completion)
    splits = [_splits(part, rows, kv_heads) for part in parts]
    pieces = sum(splits)
    outs = q.new_empty(rows, heads, pieces, size, dtype=torch.float32)
    masses = q.new_empty(rows, heads, pieces, dtype=torch.float32)
    for index, part in enumerate(parts):
        block_m = max(triton.next_power_of_2(part.tile_rows * group), 16)
        grid = (kv_heads, triton.cdiv(rows, min(part.tile_rows, 4)), splits[index])
        _attend[grid](
            *(q, cache, context.pages, part.tiles, part.count, part.lengths),
            *(None if index else context.completion.lengths, outs, masses),
            *(index * splits[0], pieces, cache.stride(0), scores.scale, scores.cap, scores.window),
            *(kv_heads, group, size, context.page_size, block_m),
            **_tuning(block_d, q.element_size()),
        )
    merged = torch.empty_like(q)
    block_p = triton.next_power_of_2(pieces)
    block_q = max(2048 // (block_p * block_d), 1)
    _merge[rows, triton.cdiv(heads, block_q)](
        *(outs, masses, context.prompt.lengths, context.completion.lengths, merged),
        *(splits[0], pieces, heads, size, block_q, block_p, block_d),
    )
    return merged


paged_attention = by_device(paged_attention_triton, paged_attention_torch)
