"""The study's tables and figures, and the differences that decide each claim."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.study.arms import MAIN, VARIANTS
from bench.study.ledger import Result, score, trial_of
from bench.study.plan import AUTO, REGIMES, SMOLLM2_NGU, scored_set
from bench.study.testbed import BUCKETS
from ngu.analysis.intervals import interval, shown
from ngu.pages import plots

Runs = dict[str, list[Result]]  # by arm
Study = dict[tuple[str, str], Runs]  # by task and regime

PLOTTED = ("K=4", "K=32", "p=0.75", "p=0.95", AUTO)
# Each is the first arm's score less the second's, seed by seed.
CONTRASTS = [
    *((arm, "K=4") for arm in (*MAIN[1:], AUTO, "curriculum", "synchronous K=4")),
    *((AUTO, arm) for arm in MAIN[4:]),
    ("p=0.75", "K=8"),
    *((arm, "p=0.75") for arm in ("curriculum", "synchronous NGU", "Reinforce-Ada-Seq")),
    ("synchronous NGU", "synchronous K=4"),
    *((arm, "p=0.95") for arm, parent in VARIANTS.items() if parent == "p=0.95"),
    *((arm, "best K") for arm in (SMOLLM2_NGU, AUTO)),
]


def write(study: Study, folder: Path) -> None:
    (folder / "tables.md").write_text("\n".join(_tables(study)))
    if all(set(PLOTTED) <= study.get(("sums", regime), {}).keys() for regime in REGIMES):
        with plots.style():
            for axis in ("tokens", "steps"):
                (folder / f"by-{axis}.svg").write_bytes(_figure(study, axis))


def contrasts(study: Study) -> Iterator[str]:
    for (task, regime), runs in study.items():
        names = _scores(task, regime)
        yield f"\n{task}, {regime}: {' | '.join(names)}"
        for first, second in CONTRASTS:
            if first in runs and second in runs:
                pairs = list(zip(runs[first], runs[second], strict=True))
                gaps = [interval([score(a, n) - score(b, n) for a, b in pairs]) for n in names]
                yield f"  {first} less {second}: " + " | ".join(shown(*g, "+.2f") for g in gaps)
        if task != "smollm2" and regime == "pool" and "K=4" in runs:
            fixed = [runs[arm] for arm in runs if arm.startswith("K=")]
            goal = max(np.mean([score(r, "trained hard") for r in each]) for each in fixed)
            for arm in [arm for arm in runs if arm.startswith(("p=", "Reinforce"))]:
                yield f"  {arm} reaches the best K's hard score with {_share(runs[arm], goal)}"


def _share(results: list[Result], goal: float) -> str:
    budget = trial_of(results[0]).budget
    for share in np.linspace(0, 1, 101):
        if np.mean([score(result, "trained hard", share * budget) for result in results]) >= goal:
            return f"{share:.0%} of the tokens"
    return "no share of the tokens"


def _scores(task: str, regime: str) -> list[str]:
    if task == "smollm2":
        return ["trained all", "unseen all", "trained 3+3 digits", "unseen 3+3 digits"]
    other = "unseen" if regime == "pool" else "trained"
    names = [f"{scored_set(regime)} {bucket}" for bucket in (*BUCKETS, "all")]
    return [*names, f"{other} hard", f"{other} all"]


def _tables(study: Study) -> Iterator[str]:
    yield "# The study's scores\n\npass@1, with 95% intervals over seeds. `python -m bench.study`"
    yield "writes this file, and [the study's page](../../../docs/study.md) has the method.\n"
    for (task, regime), runs in study.items():
        names, first = _scores(task, regime), next(iter(runs.values()))
        steps = min(result["curve"]["steps"][-1] for each in runs.values() for result in each)
        yield f"## {task}, {regime}: {len(first)} seeds\n"
        budget = trial_of(first[0]).budget
        for title, at, axis in (
            (f"{budget:,} sampled tokens", budget, "tokens"),
            (f"{steps} steps", steps, "steps"),
        ):
            other = "steps" if axis == "tokens" else "tokens"
            yield f"After {title}:\n\n| Arm | Rate | {other} | {' | '.join(names)} |"
            yield "|---" * (3 + len(names)) + "|"
            if not first[0]["curve"]["steps"][0]:
                starts = [f"{np.mean([r['curve'][name][0] for r in first]):.3f}" for name in names]
                yield f"| before | | 0 | {' | '.join(starts)} |"
            for arm, each in runs.items():
                label = arm if arm == each[0]["arm"] else f"{arm}: {each[0]['arm']}"
                spent = np.mean([score(result, other, at, axis) for result in each])
                cells = [
                    shown(*interval([score(r, n, at, axis) for r in each]), ".2f") for n in names
                ]
                yield f"| {label} | {each[0]['lr']:g} | {spent:,.0f} | {' | '.join(cells)} |"
            yield ""


def _figure(study: Study, axis: str) -> bytes:
    places = [(regime, bucket) for regime in REGIMES for bucket in ("easy", "hard", "extra hard")]
    titles = [f"{regime.capitalize()}: {bucket}, {scored_set(regime)}" for regime, bucket in places]
    label = "sampled tokens" if axis == "tokens" else axis
    figure, panels = plots.panels(titles, label, "pass@1", columns=3)
    for (regime, bucket), panel in zip(places, panels, strict=True):
        for arm, colour in plots.colours(PLOTTED).items():
            each, name = study["sums", regime][arm], f"{scored_set(regime)} {bucket}"
            end = (
                trial_of(each[0]).budget
                if axis == "tokens"
                else min(r["curve"][axis][-1] for r in each)
            )
            x = np.linspace(0, end, 9)
            points = [interval([score(result, name, at, axis) for result in each]) for at in x]
            plots.band(panel, x, *np.transpose(points), colour)
    names = [f"GRPO, {arm}" if arm[0] == "K" else f"NGU, {arm}" for arm in PLOTTED]
    corner = "upper left" if axis == "tokens" else "upper right"
    panels[2].legend(panels[2].lines, names, loc=corner, fontsize=8, labelspacing=0.2)
    return plots.svg(figure)
