"""What the user sees: a line for each step, under a live status line where there is a terminal."""

import logging
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from ngu.difficulty import parts

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
REFRESH_S = 0.25
WARNINGS_OF_A_KIND = 5  # metrics.jsonl counts the rest
QUIET_S = 60  # without a terminal, the longest that the log stays silent
HEADING = (
    "     step  pass rate             groups solved retried gave up  length  tokens/s     time"
)


def printable(text: str) -> str:
    """Users' and models' text must not steer the terminal."""
    return CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


class _Console(Console):
    """A lost terminal or pipe, as when Ctrl-C ends `tee` too, must not stop a run from saving."""

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError:
            self.quiet = True
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Display(logging.Handler):
    """Also shows the package's log messages, while it is open."""

    def __init__(self) -> None:
        super().__init__()
        self.console = _Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self.live = Live(console=self.console, auto_refresh=False, transient=True)
        self.logger = logging.getLogger("ngu")
        self.shown_s = time.monotonic()
        self.lines = 0
        self._warnings: dict[str, set[str]] = defaultdict(set)

    def __enter__(self) -> Self:
        self._before = self.logger.level, self.logger.propagate
        self.logger.addHandler(self)
        self.logger.setLevel(logging.INFO)
        self.logger.propagate = False  # or a caller's own handler would repeat every line
        return self

    def __exit__(self, *exception: object) -> None:
        self.live.stop()
        self.logger.removeHandler(self)
        level, self.logger.propagate = self._before
        self.logger.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "")

    def say(self, text: str, style: str = "") -> None:
        self.console.print(self._text(text, style))
        self.shown_s = time.monotonic()

    def warn(self, kind: str, message: str) -> None:
        said = self._warnings[kind]
        if message not in said and len(said) < WARNINGS_OF_A_KIND:
            said.add(message)
            self.logger.warning(message)

    def status(self, text: str) -> None:
        waited_s = time.monotonic() - self.shown_s
        if waited_s > REFRESH_S and self.console.is_terminal:
            self.live.start()
            self.live.update(Text(text, "dim"), refresh=True)
            self.shown_s = time.monotonic()
        elif waited_s > QUIET_S:
            self.say(text)

    def evaluating(self, done: int, total: int) -> None:
        self.status(f"evaluating: {done} of {total} problems")

    def step(self, metrics: dict[str, Any], steps: int) -> None:
        if self.lines % 40 == 0:
            self.say(HEADING, "bold")
        self.lines += 1
        m, rate = metrics, metrics.get("pass_rate")
        gauge = "" if rate is None else f"{rate:.2f} {'#' * round(15 * rate):.<15}"
        minutes, seconds = divmod(round(m["wall_s"]), 60)
        self.say(
            f"{m['step']:>4}/{steps:<4}  {gauge:<20}{m['groups']:>8}{m['solved']:>7}"
            f"{m['retried']:>8}{m['given_up']:>8}{m['mean_length']:>8.0f}"
            f"{m['tokens_per_s']:>10,.0f}{minutes:>6}:{seconds:02}"
        )

    def evaluation(self, record: dict[str, Any]) -> None:
        self.say(f"Step {record['step']}: {_headline(record)}", "cyan")

    def scores(self, record: dict[str, Any]) -> None:
        names = [name for name in record if name.startswith("pass@")]
        rows = [
            (name, str(part["size"]), *(_rate(part, score) for score in [*names, "reward"]))
            for name, part in parts(record).items()
        ]
        self.table(("", "count", *names, "reward"), rows)
        self.say(f"{record['samples']} samples each: {_headline(record)}", "cyan")

    def before_and_after(self, first: dict[str, Any], last: dict[str, Any]) -> None:
        before = parts(first)
        rows = [(n, str(p["size"]), _rate(before.get(n)), _rate(p)) for n, p in parts(last).items()]
        self.table(("pass@1", "problems", f"step {first['step']}", f"step {last['step']}"), rows)

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        table = Table(*(Column(self._text(heading), overflow="fold") for heading in headings))
        for row in rows:
            table.add_row(*map(self._text, row))
        self.console.print(table)

    def _text(self, text: str, style: str = "") -> Text:
        encoding = self.console.encoding
        return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)


def _headline(record: dict[str, Any]) -> str:
    overlap = f", {record['overlap']} of them trained on" if record["overlap"] else ""
    ungraded = f"; {record['ungraded']} could not be graded" if record["ungraded"] else ""
    return f"pass@1 {_rate(record)} on {record['problems']} evaluation problems{overlap}{ungraded}."


def _rate(part: dict[str, Any] | None, score: str = "pass@1") -> str:
    return "-" if not part or part.get(score) is None else f"{part[score]:.3f}"
