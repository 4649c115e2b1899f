"""The sampler's tensors: the KV cache, the fixed input buffers, and the forward pass on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ngu.hardware import pinned, upload
from ngu.kernels.matmul import project
from ngu.kernels.paged_attention import paged_attention
from ngu.kernels.paged_context import AttentionRule, Context, Part
from ngu.kernels.sample import sample
from ngu.model.base import Model
from ngu.rollout import Sampling
from ngu.sampler import steps as layout
from ngu.sampler.graphs import Graphs
from ngu.sampler.nucleus import nucleus
from ngu.sampler.steps import FIELDS, Geometry, Steps


@dataclass(frozen=True)
class Drawn:
    """Tokens and log-probs on their way to the host."""

    values: Tensor  # [steps, 2, B] fp32, which holds ids of up to 2^24 exactly
    arrived: torch.cuda.Event | None

    def read(self) -> tuple[list[list[int]], list[list[float]]]:
        """Each row's tokens and log-probs. The sampler waits for the device only here."""
        if self.arrived is not None:
            self.arrived.synchronize()
        tokens, logps = self.values.numpy().transpose(1, 2, 0)
        return tokens.astype(np.int64).tolist(), logps.tolist()


class Runner:
    def __init__(
        self,
        model: Model,
        cache: Tensor,  # [layers, 2 K, slots, D]
        geometry: Geometry,
        temperature: float,
        most_rows: int,
        longest: tuple[int, int],  # prompt and completion
    ) -> None:
        self.model, self.cache, self.geometry, self.longest = model, cache, geometry, longest
        self.head, self.sampling, self.device = model.head, Sampling(temperature), cache.device
        self.graphs = Graphs(self.device)
        # Inference mode makes each op cheaper, which graphs do not need. Other models' code might
        # keep a tensor from it, which the learner could not use.
        self._inference = model.path == "fused" and not cache.is_cuda
        rows, width = geometry.rows(most_rows), sum(longest) // geometry.page_size + 2
        self.words = cache.new_zeros(FIELDS * rows + 2, dtype=torch.int64)
        self.pages = cache.new_zeros(rows * width, dtype=torch.int32)
        self.drawn = cache.new_zeros(2 * rows, dtype=torch.float32)  # B tokens, then B log-probs

    def prefill(self, steps: Steps) -> None:
        for _ in self._run(steps, decoding=False):
            pass

    def decode(self, steps: Steps) -> Drawn:
        """Queue a run of steps. Each reads the tokens of the one before on the device."""
        count, rows = len(steps.words), steps.words.shape[1] // FIELDS
        values = pinned(torch.empty(count, 2 * rows), self.device)
        for step in self._run(steps, decoding=True):
            values[step].copy_(self.drawn[: 2 * rows], non_blocking=True)
        arrived = torch.cuda.current_stream().record_event() if self.cache.is_cuda else None
        return Drawn(values.view(count, 2, rows), arrived)

    def _run(self, steps: Steps, decoding: bool) -> Iterator[int]:
        rows = steps.words.shape[1] // FIELDS
        self.pages[: len(steps.pages)] = upload(steps.pages, self.device)
        for step, words in enumerate(upload(steps.words, self.device)):
            self.words[: len(words)] = words
            key = rows, self.sampling if decoding else None
            with torch.inference_mode(self._inference):
                self.graphs.run(key, partial(self._forward, rows, decoding))
            yield step

    @torch.no_grad()
    def _forward(self, rows: int, decoding: bool) -> None:
        fields = self.words[: FIELDS * rows].view(FIELDS, rows)
        tokens = fields[layout.TOKEN]
        if decoding:
            tokens = torch.where(tokens < 0, self.drawn[(~tokens).clamp(min=0)].long(), tokens)
        attention = _Paged(iter(self.cache), fields[layout.SLOT], self._context(fields, decoding))
        hidden = self.model(tokens, fields[layout.POSITION], attention)
        if decoding:
            head, top_p = self.head.at(self.sampling.temperature), self.sampling.top_p
            raw, scale, cap = project(hidden, head.weight, head.bias), head.scale, head.cap
            if top_p < 1:
                raw, scale, cap = nucleus(raw, scale, cap, top_p), 1.0, None
            drawn = sample(raw, fields[layout.KEY], scale, cap)
            self.drawn[:rows], self.drawn[rows : 2 * rows] = drawn

    def _context(self, fields: Tensor, decoding: bool) -> Context:
        counts, wide = self.words[fields.numel() :], self.geometry.wide_tile

        def part(index: int, lengths: int, tiles: int, tile_rows: int) -> Part:
            table = fields[tiles : tiles + 3].view(-1, 3)
            count = counts[index : index + 1]
            return Part(fields[lengths], table, count, tile_rows, self.longest[index])

        return Context(
            part(0, layout.PROMPT_LENGTH, layout.PROMPT_TILES, wide),
            part(1, layout.COMPLETION_LENGTH, layout.COMPLETION_TILES, 1 if decoding else wide),
            self.pages,
            self.geometry.page_size,
        )


@dataclass(frozen=True)
class _Paged:
    layers: Iterator[Tensor]
    slots: Tensor
    context: Context

    def destination(self) -> tuple[Tensor, Tensor]:
        return next(self.layers).transpose(0, 1), self.slots

    def __call__(self, q: Tensor, kv: Tensor, scores: AttentionRule) -> Tensor:
        return paged_attention(q, kv.transpose(0, 1), self.context, scores)
