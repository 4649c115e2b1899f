"""A table's usable rows as problems. All are checked at once, but tokenised only when read."""

import dataclasses
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from ngu.data.layouts import Layout, RowError
from ngu.data.prompts import BATCH_CHARS, Prompt, Renderer
from ngu.data.table import Row, Table
from ngu.errors import NguError
from ngu.problem import Problem, question

AnswerCheck = Callable[[Any], str | None]  # says what is wrong with a gold answer

_BATCH = 256  # prompts tokenised in one call
_MAX_CHARS_PER_TOKEN = 100  # a longer prompt is over the limit without being tokenised


@dataclass(frozen=True, eq=False, repr=False)
class Problems(Sequence[Problem]):
    table: Table
    layout: Layout
    renderer: Renderer
    column_names: tuple[str, ...]
    rows: np.ndarray  # [P] the table's rows that are in use
    keys: np.ndarray  # [P] equal where the question is; they mean nothing in another process
    lengths: np.ndarray  # [P] at least each prompt's tokens

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> "Problems": ...
    def __getitem__(self, index: int | slice) -> "Problem | Problems":
        if isinstance(index, slice):
            return self.select(index)
        number = int(self.rows[index])
        row, layout = self.table[number], self.layout
        prompt = _prompt(row, layout, self.renderer)
        return Problem(
            row=number,
            prompt=prompt,
            tokens=self.renderer.tokens([self.renderer.text(prompt)])[0],
            answer=layout.answer_of(row),
            columns={name: row.get(layout.columns.get(name, "")) for name in self.column_names},
            label=layout.bucket_of(row),
        )

    def select(self, which: Any) -> "Problems":
        """The problems at a numpy index or mask."""
        return dataclasses.replace(
            self, rows=self.rows[which], keys=self.keys[which], lengths=self.lengths[which]
        )


def screen(
    table: Table,
    layout: Layout,
    renderer: Renderer,
    limit: int,
    *,
    needs_answer: bool,
    check_answer: AnswerCheck | None = None,
) -> tuple[Problems, list[str]]:
    """The rows that can be used, with prompts of at most `limit` tokens, and notes on the rest."""
    rows, keys, bounds = array("q"), array("q"), array("d")
    no_prompt, no_answer = [], []
    finished, flattened = layout.is_finished_text, False
    for number, row in enumerate(table):
        try:
            prompt = layout.prompt_of(row)
            answer = layout.answer_of(row) if needs_answer else None
            if prompt is None:
                no_prompt.append(number)
            elif check_answer and (fault := check_answer(answer)):
                raise RowError(fault)
            elif needs_answer and answer is None:
                no_answer.append(number)
            else:
                rows.append(number)
                keys.append(hash(question(prompt)))
                flattened |= not (renderer.uses_template or isinstance(prompt, str))
                prompt = renderer.prepare(prompt, is_finished_text=finished)
                bounds.append(renderer.most_tokens(prompt))
        except RowError as error:
            raise table.error(number, str(error)) from error

    arrays = np.array(rows), np.array(keys), np.array(bounds)
    problems = Problems(table, layout, renderer, tuple(layout.columns), *arrays)
    _count_tokens(problems, limit)
    fits = problems.lengths <= limit
    skips = {
        "with no prompt": no_prompt,
        "with no gold answer": no_answer,
        f"with a prompt of over {limit:,} tokens (the limit from --max-prompt-tokens and the "
        "model's context)": problems.rows[~fits].tolist(),
    }
    notes = [
        f"Skipped {len(skipped):,} of {len(table):,} rows of {table.name} {cause}: "
        f"{table.places(skipped)}."
        for cause, skipped in skips.items()
        if skipped
    ]
    if not fits.any():
        raise NguError(f"{table.name} has no row that can be used. {' '.join(notes)}")
    if layout.decimal_comma:
        notes.append(f"{table.name} has semicolons, so its answers such as 3,5 are read as 3.5.")
    if flattened:
        notes.append(
            f"No chat template is in use: the messages of {table.name} are joined as text."
        )
    return problems.select(fits), notes


def _count_tokens(problems: Problems, limit: int) -> None:
    """Replace the bounds over `limit` by counts, and the highest others to tighten the maximum."""
    lengths, renderer = problems.lengths, problems.renderer
    highest = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths > limit) + _BATCH]
    texts, size = {}, 0
    for index in highest:
        number = problems.rows[index]
        try:
            text = renderer.text(_prompt(problems.table[number], problems.layout, renderer))
        except RowError as error:
            raise problems.table.error(number, str(error)) from error
        if len(text) <= limit * _MAX_CHARS_PER_TOKEN:
            texts[index], size = text, size + len(text)
        if texts and (len(texts) == _BATCH or size > BATCH_CHARS or index == highest[-1]):
            lengths[list(texts)] = list(map(len, renderer.tokens(list(texts.values()))))
            texts, size = {}, 0


def _prompt(row: Row, layout: Layout, renderer: Renderer) -> Prompt:
    prompt = layout.prompt_of(row)
    assert prompt is not None
    return renderer.prepare(prompt, is_finished_text=layout.is_finished_text)
