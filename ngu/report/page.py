"""The report's sections, in order."""

from collections.abc import Sequence
from pathlib import Path

from ngu.difficulty import Difficulty
from ngu.pages import plots
from ngu.pages.page import write_page
from ngu.report import learning, sampling
from ngu.report.arms import find_runs, group
from ngu.run.folder import check_target


def report(paths: list[Path], out: Path, difficulties: Sequence[Path] = ()) -> None:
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
