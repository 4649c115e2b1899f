"""From the settings to the problems of a run."""

import dataclasses
import hashlib
from dataclasses import dataclass
from typing import Any

from ngu.config import Config
from ngu.data.layouts import find_layout, headers
from ngu.data.problems import AnswerCheck, Problems, screen
from ngu.data.prompts import Renderer
from ngu.data.sources import SET_COLUMN, read_source, task_of
from ngu.data.split import check_overlap, hold_out, subset
from ngu.errors import NguError


@dataclass(frozen=True)
class Data:
    train: Problems  # a problem is tokenised each time it is read
    eval: Problems  # empty with evaluation off, or with a single prompt to share out
    fingerprint: str  # of the content of both, wherever it is stored
    notes: list[str]  # sentences for the user
    overlap: int  # evaluation problems that are also trained on
    longest_prompt: int  # no prompt has more tokens
    column_names: tuple[str, ...]  # the keys of every problem's `columns`


def load_data(
    config: Config,
    tokenizer: Any,
    context_tokens: int,
    *,
    dataset: Any = None,
    eval_dataset: Any = None,
    needs_answer: bool = True,
    check_answer: AnswerCheck | None = None,
    evaluation_only: bool = False,
) -> Data:
    """Read and check the data. `dataset` and `eval_dataset` stand in for the settings' own."""
    renderer = Renderer(config, tokenizer)
    limit = min(config.max_prompt_tokens or context_tokens, context_tokens - 1)
    notes: list[str] = []

    def read(source: Any, *, evaluation: bool) -> Problems:
        table = read_source(source, headers(config), evaluation=evaluation)
        bucket = task.bucket_column if (task := task_of(source)) else SET_COLUMN
        layout = find_layout(table, config, needs_answer=needs_answer, bucket=bucket)
        problems, skips = screen(
            table, layout, renderer, limit, needs_answer=needs_answer, check_answer=check_answer
        )
        notes.extend(skips)
        return problems if evaluation else subset(problems, config.max_prompts)

    source = config.data if dataset is None else dataset
    eval_source = config.eval_data if eval_dataset is None else eval_dataset
    if eval_source is None and task_of(source):
        eval_source = source

    overlap = 0
    if evaluation_only:
        held = read(eval_source, evaluation=True)
        train = held[:0]
    elif not config.eval_every:
        train = read(source, evaluation=False)
        held = train[:0]
    elif eval_source is None:
        train, held, note = hold_out(read(source, evaluation=False), config.hold_out_seed)
        notes.append(note)
    else:
        train, held = read(source, evaluation=False), read(eval_source, evaluation=True)
        overlap, shared = check_overlap(train, held, allowed=config.allow_overlap)
        notes.extend(shared)
    # Buckets are for evaluation, so a separate training set can do without the column.
    if config.bucket_column and held.layout.bucket is None and config.eval_every:
        raise NguError(
            f"{held.table.name} has no column {config.bucket_column}. "
            f"Set --bucket-column to one of {', '.join(held.table.columns)}"
        )

    names = tuple(dict.fromkeys(train.column_names + held.column_names))
    return Data(
        train=dataclasses.replace(train, column_names=names),
        eval=dataclasses.replace(held, column_names=names),
        fingerprint=_fingerprint(config, train, held),
        notes=notes,
        overlap=overlap,
        longest_prompt=int(max(train.lengths.max(initial=0), held.lengths.max(initial=0))),
        column_names=names,
    )


def _fingerprint(config: Config, *parts: Problems) -> str:
    wording = config.prompt_format, config.system_prompt, config.prompt_suffix
    digest = hashlib.sha256(ascii(wording).encode())
    for part in parts:
        layout = part.layout
        content = part.table.digest, layout.prompt, layout.answer, layout.decimal_comma, len(part)
        digest.update(ascii(content).encode() + part.rows.tobytes())
    return digest.hexdigest()
