"""Compare runs on one self-contained page. Runs that differ only by seed are grouped."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ngu.difficulty import Difficulty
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
    report(given.runs, given.out, given.difficulty)


def report(paths: list[Path], out: Path, difficulties: Sequence[Path] = ()) -> None:
    from ngu.pages import plots
    from ngu.pages.page import check_target, write_page
    from ngu.report import learning, sampling
    from ngu.report.arms import find_runs, group

    check_target(out)
    others = {path: Difficulty.read(path) for path in difficulties}
    arms = group(runs := find_runs(paths))
    with plots.style():
        sections = [
            sampling.overview(arms),
            learning.curves(arms, "Learning", None),
            learning.matthew(arms, "Gain against difficulty", None),
        ]
        for path, difficulty in others.items():
            sections.append(learning.curves(arms, f"Learning, by {path.name}", difficulty))
            sections.append(learning.matthew(arms, f"Gain, by {path.name}", difficulty))
        parts = sampling.composition, sampling.decisions, sampling.chains_and_staleness
        sections += [part(arms) for part in (*parts, sampling.samples)]
    models = ", ".join(dict.fromkeys(f"{run.config.model} on {run.config.data}" for run in runs))
    write_page(out, "ngu report", f"{len(runs)} run{'s' * (len(runs) > 1)} of {models}.", sections)
    print(f"Wrote {out}")


if __name__ == "__main__":
    cli.run(main)
