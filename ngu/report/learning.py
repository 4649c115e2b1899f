"""What each arm learnt, by difficulty."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ngu.analysis.intervals import interval, shown
from ngu.analysis.spans import elapsed
from ngu.analysis.stored import Stored
from ngu.difficulty import Difficulty, Outcome, bucket_order, parts
from ngu.evaluate.summary import by_bucket, summarise
from ngu.pages import plots
from ngu.pages.page import Section, Table
from ngu.report.arms import Arm

AXES = {"steps": "step", "sampled tokens": "sampled_tokens", "minutes": "wall_s"}
MOST_BUCKETS = 12
POINTS = 60
RATE_EDGES = (0, 0.1, 0.25, 0.5, 0.75, 1)  # the upper ends of the bins of initial pass rate
INTERVALS = "Intervals are 95%: over seeds, or over problems for an arm with one run."


@dataclass
class Curve:
    steps: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)  # over problems
    size: int = 0


def curves(arms: list[Arm], title: str, difficulty: Difficulty | None) -> Section:
    """By the runs' own buckets, or else by those of `difficulty`."""
    found = {run: _curves(run, difficulty) for arm in arms for run in arm.runs}
    sizes = {name: curve.size for each in found.values() for name, curve in each.items()}
    if not sizes:
        why = "was made with per-problem outcomes" if difficulty else "has been made yet"
        return Section(title, f"No evaluation {why}.")
    names = sorted(sorted(sizes, key=lambda name: -sizes[name])[:MOST_BUCKETS], key=bucket_order)
    legend, pictures = plots.colours(arm.name for arm in arms), []
    for axis in AXES:
        titles, columns = [f"{n} ({sizes[n]})" for n in names], 3 if len(names) in (5, 6, 9) else 4
        figure, panels = plots.panels(titles, axis, "pass@1", columns, (11.6 / columns, 2.5))
        for name, panel in zip(names, panels, strict=True):
            for arm in arms:
                if members := {run: found[run][name] for run in arm.runs if name in found[run]}:
                    plots.band(panel, *_averaged(members, axis), legend[arm.name])
        pictures.append(plots.picture(figure, f"pass@1 of each bucket against {axis}", axis))

    def last(arm: Arm, name: str) -> str:
        ends = [found[run][name] for run in arm.furthest if name in found[run]]
        if len(ends) == 1:
            return shown(ends[0].scores[-1], ends[0].margins[-1])
        return shown(*interval([curve.scores[-1] for curve in ends]))

    rows = [(_reached(arm), *(last(arm, name) for name in names)) for arm in arms]
    note = f"{INTERVALS} Each point averages the runs that have got that far."
    note += " Minutes leave out the evaluations."
    files = [run.difficulty for run in found]
    if not difficulty and any(file != files[0] for file in files):
        note += " THESE RUNS HAVE DIFFERENT BUCKETS: give ngu.report one file with --difficulty."
    if len(sizes) > len(names):
        note += f" Only the largest {len(names)} of {len(sizes)} buckets are shown."
    if overlap := max((e["overlap"] for run in found for e in run.evaluations), default=0):
        note += f" {overlap} evaluation problems are trained on, so this shows fitting."
    return Section(title, note, legend, pictures, Table(("Last evaluation", *names), rows))


def matthew(arms: list[Arm], title: str, difficulty: Difficulty | None) -> Section:
    legend, labels = plots.colours(arm.name for arm in arms), [f"≤ {e:g}" for e in RATE_EDGES]
    figure, [panel] = plots.panels([""], "initial pass rate", "gain in pass@1", size=(6.5, 3))
    rows = []
    for place, arm in enumerate(arms):
        gains = [gain for run in arm.furthest if (gain := _gains(run, difficulty))]
        if not gains:
            continue
        means = [[interval(part)[0] for part in each] for each in zip(*gains, strict=True)]
        points = [interval(values) for values in (gains[0] if len(gains) == 1 else means)]
        x = np.arange(len(labels)) + 0.4 * (place + 0.5) / len(arms) - 0.2
        panel.errorbar(x, *np.transpose(points), color=legend[arm.name], marker="o", markersize=4)
        rows.append((_reached(arm), *(shown(*point, "+.2f") for point in points)))
    if not rows:
        return Section(title, "This needs an evaluation at step 0 and a later one.")
    panel.set_xticks(range(len(labels)), ["0", *labels[1:]])
    panel.axhline(0, color="#999999", linewidth=0.8)
    note = (
        "From the first evaluation to the last. Problems are binned by samples other than those "
        f"that give their starting score, so chance alone shows no gain. {INTERVALS}"
    )
    picture = plots.picture(figure, "gain in pass@1 against initial pass rate")
    return Section(title, note, legend, [picture], Table(("Gain", "0", *labels[1:]), rows))


def _reached(arm: Arm) -> str:
    runs = arm.furthest
    step = max((run.evaluations[-1]["step"] for run in runs if run.evaluations), default=0)
    return f"{arm.name}, at step {step} in {len(runs)} run{'s' * (len(runs) > 1)}"


def _positions(run: Stored, axis: str) -> np.ndarray:
    """Of step 0 and each later one."""
    values = np.r_[0, run.column(AXES[axis])]
    if axis != "minutes":
        return values
    return (values - elapsed(run.spans("evaluation"), values)) / 60


def _outcomes(evaluation: dict) -> list[Outcome]:
    return [Outcome(**outcome) for outcome in evaluation.get("outcomes", ())]


def _curves(run: Stored, difficulty: Difficulty | None) -> dict[str, Curve]:
    found: dict[str, Curve] = defaultdict(Curve)
    own = difficulty or run.difficulty
    for evaluation in run.evaluations:
        outcomes = _outcomes(evaluation)
        if evaluation["step"] > len(run.steps) or (difficulty and not outcomes):
            continue
        result = summarise(outcomes, 1, difficulty) if difficulty else evaluation
        rates = {n: [o.rate for o in members] for n, members in by_bucket(outcomes, own).items()}
        rates["all"] = [outcome.rate for outcome in outcomes]
        for name, part in parts(result).items():
            if part["pass@1"] is not None:
                curve = found[name]
                curve.steps.append(evaluation["step"])
                curve.scores.append(part["pass@1"])
                curve.margins.append(interval(rates.get(name, []))[1])
                curve.size = part["size"]
    return dict(found)


def _averaged(members: dict[Stored, Curve], axis: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    xs = [_positions(run, axis)[curve.steps] for run, curve in members.items()]
    curves = list(members.values())
    if len(curves) == 1:
        return xs[0], np.array(curves[0].scores), np.array(curves[0].margins)
    # Seeds end at slightly different places, and the last of them alone would be a false trend.
    end = max(x[-1] for x in xs)
    end = min(x[-1] for x in xs if x[-1] >= 0.8 * end)
    grid = np.unique(np.minimum(np.concatenate(xs), end))
    grid = grid if len(grid) <= POINTS else np.linspace(grid[0], end, POINTS)
    values = [np.interp(grid, x, c.scores, np.nan, np.nan) for x, c in zip(xs, curves, strict=True)]
    mean, margin = np.transpose([interval(column) for column in np.transpose(values)])
    return grid, mean, margin


def _gains(run: Stored, difficulty: Difficulty | None) -> list[list[float]]:
    """Each problem's gain, in its bin."""
    if len(run.evaluations) < 2 or run.evaluations[0]["step"]:
        return []
    difficulty = difficulty or run.difficulty
    final = {outcome.key: outcome.rate for outcome in _outcomes(run.evaluations[-1])}
    bins: list[list[float]] = [[] for _ in RATE_EDGES]
    for outcome in _outcomes(run.evaluations[0]):
        binning, start = outcome.passes[::2], outcome.passes[1::2]
        if difficulty and outcome.key in difficulty.outcomes:
            binning, start = difficulty.outcomes[outcome.key].passes, outcome.passes
        if start and outcome.key in final:
            place = np.searchsorted(RATE_EDGES, binning.count("1") / len(binning))
            bins[place].append(final[outcome.key] - start.count("1") / len(start))
    return bins if any(bins) else []
