"""The sampler that lives in the trainer's process and reads the learner's weights in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ngu.errors import NguError
from ngu.kernels.paged_context import tile_rows
from ngu.model.base import Model
from ngu.rollout import Round, Sampling, Source
from ngu.sampler.pages import Pages
from ngu.sampler.runner import Drawn, Runner
from ngu.sampler.scheduler import Limits, Scheduler, Sequence
from ngu.sampler.steps import Geometry, decode_steps, prefill_steps


@dataclass(frozen=True)
class Pace:
    steps: int  # decode steps in a turn
    ahead: bool  # queue a turn before reading the one before, so that the device never idles
    page_size: int
    prefill_rows: int
    tile_lines: int = 64  # queries that attention takes through a set of keys together

    @classmethod
    def of(cls, device: torch.device, new_tokens: int, is_toy: bool = False) -> "Pace":
        if is_toy:  # planning a turn costs more than a wasted step
            return cls(min(new_tokens, 8), ahead=False, page_size=8, prefill_rows=2048)
        if device.type == "cpu":
            return cls(steps=1, ahead=False, page_size=4, prefill_rows=512, tile_lines=384)
        # A finished row runs on for up to two turns, so short completions get short turns.
        steps = min(max(new_tokens // 32, 2), 8)
        return cls(steps, ahead=True, page_size=16, prefill_rows=2048)

    def cache_tokens(self, rows: int, longest: int) -> int:
        """The most that so many sequences can fill."""
        return (rows + 1) * (longest + self.steps + 2 * self.page_size)


class EmbeddedSampler:
    """Each call of `turn` draws a few more tokens for every running sequence."""

    overlaps = False

    def __init__(
        self,
        model: Model,
        memory: Tensor,  # zeroed, flat; it becomes the KV cache
        limits: Limits,
        longest_prompt: int,
        temperature: float,
        pace: Pace,
        borrowed: bool = False,  # the learner needs `memory` back for each step
    ) -> None:
        shape, size = model.shape, pace.page_size
        pages = Pages(len(memory) // (shape.cached_per_token * size), size)
        longest = (longest_prompt, limits.new_tokens + pace.steps)
        total = min(sum(longest), limits.context + pace.steps)
        if pages.free < pages.needed(total) + 1:
            raise NguError(
                f"the KV cache has room for {pages.free * size} tokens, but one sequence can take "
                f"{total + 2 * size}. Lower --max-new-tokens or raise --cache-tokens"
            )
        cache = memory[: pages.count * size * shape.cached_per_token]
        cache = cache.view(shape.layers, 2 * shape.kv_heads, -1, shape.head_size)
        wide = tile_rows(shape.heads // shape.kv_heads, pace.tile_lines)
        geometry = Geometry(size, wide, limits.context, bucketed=pace.ahead)
        rows = max(limits.rows, pace.prefill_rows)
        self.runner = Runner(model, cache, geometry, temperature, rows, longest)
        self.scheduler = Scheduler(pages, limits)
        self.pace, self.borrowed, self.version = pace, borrowed, 0
        self._unread: tuple[list[Sequence], Drawn] | None = None

    @property
    def rounds(self) -> list[Round]:
        """The rounds that it has pulled and not yet returned."""
        return list(self.scheduler.unfinished)

    def turn(self, source: Source) -> list[Round]:
        """Pull rounds while there is room, decode, and return the rounds that are now whole."""
        runner, steps = self.runner, self.pace.steps
        prefills, sequences = self.scheduler.plan(source, self.version, steps)
        for step in prefill_steps(prefills, self.pace.prefill_rows, runner.geometry):
            runner.prefill(step)
        launched = None
        if sequences:
            launched = sequences, runner.decode(decode_steps(sequences, steps, runner.geometry))
            for row, sequence in enumerate(sequences):
                sequence.launched, sequence.row = sequence.launched + steps, row
        self._read()
        self._unread = launched
        if not self.pace.ahead:
            self._read()
        return self.scheduler.retire()

    @contextmanager
    def new_weights(self, version: int) -> Iterator[None]:
        """Step aside while the learner changes the weights in place.

        Unfinished sequences go on afterwards from the keys and values that they have, but nothing
        new starts from a prefix that the old weights computed.
        """
        if self.borrowed:
            self._read()
            self.scheduler.evict()
        yield
        if self.borrowed:
            self.runner.cache.zero_()
        self.scheduler.pages.forget()
        self.version = version

    @contextmanager
    def aside(self, sampling: Sampling) -> Iterator[None]:
        """Lend the empty sampler to other work, then go on exactly where it was."""
        saved, scheduler = self._save_cache(), self.scheduler
        self.scheduler = Scheduler(
            Pages(scheduler.pages.count, scheduler.pages.size), scheduler.limits
        )
        usual, self.runner.sampling = self.runner.sampling, sampling
        try:
            yield
        finally:
            self._read()
            self.scheduler, self.runner.sampling = scheduler, usual
            self._load_cache(saved)

    def snapshot(self) -> tuple[dict[str, Any], Tensor]:
        """Its unfinished sequences, and their keys and values.

        Those came from weights that no longer exist, so only saving them lets a resumed run equal
        an unbroken one wherever it stopped.
        """
        cache, scheduler = self._save_cache(), self.scheduler
        places = {round_: place for place, round_ in enumerate(scheduler.unfinished)}

        def describe(s: Sequence) -> dict[str, Any]:
            return vars(s) | {"round": places[s.round], "sample": s.round.samples.index(s.sample)}

        return {
            "page_size": scheduler.pages.size,
            "rounds": [round_.save() for round_ in places],
            "running": [describe(s) for s in scheduler.running],
            "waiting": [describe(s) for s in scheduler.waiting],
            "prefixes": [[page, *key] for key, page in scheduler.pages.prefixes.items()],
        }, cache

    def restore(self, state: dict[str, Any], cache: Tensor, version: int) -> None:
        self.version = version
        if "running" not in state:  # another kind of sampler saved it
            return
        scheduler, pages = self.scheduler, self.scheduler.pages
        rounds = [Round.restore(saved) for saved in state["rounds"]]

        def rebuild(saved: dict[str, Any]) -> Sequence:
            round_ = rounds[saved["round"]]
            return Sequence(**saved | {"round": round_, "sample": round_.samples[saved["sample"]]})

        scheduler.running += map(rebuild, state["running"])
        scheduler.waiting += map(rebuild, state["waiting"])
        scheduler.unfinished.update(s.round for s in (*scheduler.running, *scheduler.waiting))
        pages.restore(
            {tuple(key): page for page, *key in state["prefixes"]},
            [page for s in scheduler.running for page in (*s.prompt_pages, *s.pages)],
        )
        if (
            state["page_size"] == pages.size
            and max(pages.holders, default=0) < pages.count
            and len(scheduler.running) <= scheduler.limits.rows
        ):
            self._load_cache(cache)
        else:  # saved on other hardware: recompute
            scheduler.evict()
            pages.restore({}, [])

    def _read(self) -> None:
        if self._unread is not None:
            (sequences, drawn), self._unread = self._unread, None
            for sequence, tokens, logps in zip(sequences, *drawn.read(), strict=False):
                self.scheduler.record(sequence, tokens, logps)

    def _held(self) -> tuple[Tensor, Tensor]:
        """The cache as [layers, 2 K, pages, page_size, D], and the pages in use."""
        held = torch.tensor(sorted(self.scheduler.pages.holders), dtype=torch.int64)
        return self.runner.cache.unflatten(2, (-1, self.pace.page_size)), held

    # A layer at a time, since the device has no room for a second copy.

    def _save_cache(self) -> Tensor:
        self._read()
        cache, held = self._held()
        saved = torch.empty(*cache.shape[:2], len(held), *cache.shape[3:], dtype=cache.dtype)
        for layer, copy in zip(cache, saved, strict=True):
            copy.copy_(layer[:, held])
        return saved

    def _load_cache(self, saved: Tensor) -> None:
        cache, held = self._held()
        for layer, copy in zip(cache, saved, strict=True):
            layer[:, held] = copy.to(layer)
