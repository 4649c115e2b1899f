"""What the user sees: a line for each step, under a live status line where there is a terminal."""

import logging
import os
import re
import time
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
REFRESH_S = 0.25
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
        overlap = f", {record['overlap']} of them trained on" if record["overlap"] else ""
        ungraded = f"; {record['ungraded']} could not be graded" if record["ungraded"] else ""
        self.say(
            f"Step {record['step']}: pass@1 {_rate(record)} on {record['problems']} "
            f"evaluation problems{overlap}{ungraded}.",
            "cyan",
        )

    def before_and_after(self, first: dict[str, Any], last: dict[str, Any]) -> None:
        table = Table("pass@1", "problems", f"step {first['step']}", f"step {last['step']}")
        rows = [(name, first["buckets"].get(name), b) for name, b in last["buckets"].items()]
        for name, before, after in [*rows, ("all", first, last)]:
            table.add_row(self._text(name), str(after["problems"]), _rate(before), _rate(after))
        self.console.print(table)

    def _text(self, text: str, style: str = "") -> Text:
        encoding = self.console.encoding
        return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)


def _rate(record: dict[str, Any] | None) -> str:
    return "-" if not record or record["pass@1"] is None else f"{record['pass@1']:.3f}"
