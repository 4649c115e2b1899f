"""Turn the scheduler's plans into the integer arrays that a forward pass reads.

A step has B rows of one token each, whether it decodes or prefills. All that it needs, bar the page
list, is one int64 array [FIELDS * B + 2], so that a single copy sets a captured graph up.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby

import numpy as np

from ngu.sampler.scheduler import Prefill, Sequence

# Fields of B words each. A token of -1 - r stands for the one that row r drew in the step before.
TOKEN, POSITION, SLOT, KEY, PROMPT_LENGTH, COMPLETION_LENGTH = range(6)
PROMPT_TILES, COMPLETION_TILES = 6, 9  # [B, 3] each; the last two words count the tiles
FIELDS = 12

Tile = tuple[int, int, int]


@dataclass(frozen=True)
class Steps:
    words: np.ndarray  # [steps, FIELDS * B + 2]
    pages: np.ndarray  # int32


@dataclass(frozen=True)
class Geometry:
    page_size: int
    wide_tile: int  # rows in a tile of prompt keys, and in any tile of a prefill step
    context: int
    bucketed: bool  # pad B to one of a few sizes, each of which has a CUDA graph

    def rows(self, needed: int) -> int:
        if not self.bucketed:
            return needed
        grain = 8 if needed <= 16 else 16 if needed <= 128 else 64 if needed <= 512 else 128
        return -(-needed // grain) * grain


def decode_steps(sequences: list[Sequence], steps: int, geometry: Geometry) -> Steps:
    count, size = len(sequences), geometry.page_size
    pages: list[list[int]] = []
    prompt_tiles: list[Tile] = []
    row = offset = 0
    for table, run in groupby(s.prompt_pages for s in sequences):
        rows = sum(1 for _ in run)
        if table:
            prompt_tiles += _tiles(row, rows, offset, geometry.wide_tile)
            pages.append(table)
        row, offset = row + rows, offset + len(table)
    pages += [s.pages for s in sequences]
    flat = np.fromiter(chain.from_iterable(pages), np.int32)

    inputs = [
        (_input(s), len(s.round.prompt) - 1, s.launched, s.sample.seed, len(s.pages))
        for s in sequences
    ]
    token, prefix, launched, seed, held = np.array(inputs, np.int64).T
    starts = offset + held.cumsum() - held
    index = launched + np.arange(steps)[:, None]  # [steps, count], within the completion
    own_tiles = np.stack([np.arange(count), np.ones_like(starts), starts], axis=1)

    words, fields = _blank(steps, geometry.rows(count), np.array(prompt_tiles), own_tiles)
    fields[0, TOKEN, :count], fields[1:, TOKEN, :count] = token, -1 - np.arange(count)
    fields[:, POSITION, :count] = np.minimum(prefix + index, geometry.context - 1)  # on overrun
    fields[:, SLOT, :count] = flat[starts + index // size] * size + index % size
    fields[:, KEY, :count] = seed + index
    fields[:, PROMPT_LENGTH, :count], fields[:, COMPLETION_LENGTH, :count] = prefix, index + 1
    return Steps(words, flat)


def prefill_steps(prefills: list[Prefill], most_rows: int, geometry: Geometry) -> Iterator[Steps]:
    """In order, since a later prompt may read the pages that an earlier one fills."""
    pieces, room = [], most_rows
    for prefill in prefills:
        done = 0
        while done < len(prefill.tokens):
            tokens = prefill.tokens[done : done + room]
            pieces.append(
                Prefill(prefill.sequence, prefill.in_prompt, prefill.start + done, tokens)
            )
            done, room = done + len(tokens), room - len(tokens)
            if not room:
                yield _prefill_step(pieces, geometry)
                pieces, room = [], most_rows
    if pieces:
        yield _prefill_step(pieces, geometry)


def _prefill_step(pieces: list[Prefill], geometry: Geometry) -> Steps:
    size, wide = geometry.page_size, geometry.wide_tile
    pages: list[int] = []
    prompt_tiles: list[Tile] = []
    own_tiles: list[Tile] = []
    columns, row = [], 0
    for piece in pieces:
        sequence, rows = piece.sequence, len(piece.tokens)
        index = piece.start + np.arange(rows)
        column = np.zeros((PROMPT_TILES, rows), np.int64)
        if sequence.prompt_pages:
            prompt_tiles += _tiles(row, rows, len(pages), wide)
            pages += sequence.prompt_pages
        if piece.in_prompt:
            table = sequence.prompt_pages
            column[POSITION], column[PROMPT_LENGTH] = index, index + 1
        else:
            table, prefix = sequence.pages, len(sequence.round.prompt) - 1
            own_tiles += _tiles(row, rows, len(pages), wide)
            pages += table
            column[POSITION], column[PROMPT_LENGTH] = prefix + index, prefix
            column[COMPLETION_LENGTH] = index + 1
        column[TOKEN] = piece.tokens
        column[SLOT] = np.array(table)[index // size] * size + index % size
        columns.append(column)
        row += rows
    words, fields = _blank(1, geometry.rows(row), np.array(prompt_tiles), np.array(own_tiles))
    fields[0, :PROMPT_TILES, :row] = np.concatenate(columns, axis=1)
    return Steps(words, np.array(pages, np.int32))


def _input(sequence: Sequence) -> int:
    drawn = sequence.sample.tokens
    if sequence.launched > len(drawn):
        return -1 - sequence.row
    return drawn[-1] if drawn else sequence.round.prompt[-1]


def _tiles(first: int, rows: int, offset: int, most: int) -> list[Tile]:
    return [(first + i, min(most, rows - i), offset) for i in range(0, rows, most)]


def _blank(steps: int, rows: int, *tiles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Words with their tiles filled in, and a view of them as [steps, FIELDS, rows].

    A row of zeros is padding: it sees nothing and writes to the scratch page.
    """
    words = np.zeros((steps, FIELDS * rows + 2), np.int64)
    for field, part in zip((PROMPT_TILES, COMPLETION_TILES), tiles, strict=True):
        words[:, field * rows : field * rows + part.size] = part.ravel()
    words[:, -2:] = [len(part) for part in tiles]
    return words, words[:, :-2].reshape(steps, FIELDS, rows)
