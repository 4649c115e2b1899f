"""Compare runs on one self-contained page. Runs that differ only by seed are grouped."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ngu.run import cli


def main(args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m ngu.report", description=__doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or a folder of them")
    add("--out", type=Path, default=Path("report.html"), help="(default: report.html)")
    add(
        "--difficulty",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="also show the evaluations by this file's buckets, such as a later checkpoint's",
    )
    given = parser.parse_args(args)

    from ngu.report.page import report

    report(given.runs, given.out, given.difficulty)


if __name__ == "__main__":
    cli.run(main)
