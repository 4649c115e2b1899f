"""Where each arm's samples went, and what they looked like."""

from collections import Counter
from typing import Any

import numpy as np

from ngu.difficulty import bucket_order
from ngu.pages import plots
from ngu.pages.page import Excerpt, Section, Table
from ngu.report.arms import Arm

DECISIONS = ("groups", "solved", "retried", "given_up", "no_contrast")
BINS = 40  # of steps
MOST_PARTS = 8
EXCERPTS = 5  # for each arm
MOST_COMPLETIONS = 8
MOST_CHARACTERS = 6000


def overview(arms: list[Arm]) -> Section:
    def mean(arm: Arm, name: str, unit: float = 1) -> str:
        ends = [run.steps[-1][name] if run.steps else 0 for run in arm.runs]
        return f"{np.mean(ends) / unit:,.{int(unit > 1)}f}"

    def cells(arm: Arm) -> tuple[str, ...]:
        seeds = ", ".join(str(run.config.seed) for run in arm.runs)
        totals = [mean(arm, name) for name in ("step", "sampled_tokens", "trained_tokens")]
        return arm.name, arm.flags or "-", seeds, *totals, mean(arm, "wall_s", 60)

    rows = list(map(cells, arms))
    headings = ("Arm", "Settings", "Seeds", "Steps", "Sampled tokens", "Trained tokens", "Minutes")
    note = "Runs that differ only by seed form an arm. Totals are means so far."
    return Section("Arms", note, table=Table(headings, rows))


def composition(arms: list[Arm]) -> Section:
    title = "Batch composition"
    steps = [step for arm in arms for run in arm.runs for step in run.steps]
    totals: Counter[str] = Counter()
    for step in steps:
        totals.update({name: part["tokens"] for name, part in step.get("composition", {}).items()})
    if not totals:
        return Section(title, "This needs --difficulty, or a --bucket-column in the training data.")
    names = sorted((name for name, _ in totals.most_common(MOST_PARTS)), key=bucket_order)
    legend, pictures = plots.colours(names), []
    for what in ("groups", "trained_samples", "tokens"):
        label = what.replace("_", " ")
        figure, panels = plots.panels([arm.name for arm in arms], "steps", f"share of {label}")
        for arm, panel in zip(arms, panels, strict=True):
            own = [step for run in arm.runs for step in run.steps]
            parts = [[s.get("composition", {}).get(n, {}).get(what, 0) for n in names] for s in own]
            _stack(panel, own, parts, list(legend.values()))
        pictures.append(plots.picture(figure, f"each difficulty's share of {label}", label))
    return Section(title, "By the initial difficulty of the training prompts.", legend, pictures)


def decisions(arms: list[Arm]) -> Section:
    legend = plots.colours(name.replace("_", " ") for name in DECISIONS)
    figure, panels = plots.panels([arm.name for arm in arms], "steps", "share of rounds")
    for arm, panel in zip(arms, panels, strict=True):
        steps = [step for run in arm.runs for step in run.steps]
        _stack(panel, steps, [[s[name] for name in DECISIONS] for s in steps], [*legend.values()])
    picture = plots.picture(figure, "what became of the rounds")
    return Section("What became of the rounds", legend=legend, pictures=[picture])


def chains_and_staleness(arms: list[Arm]) -> Section:
    legend, rows = plots.colours(arm.name for arm in arms), []
    titles = ("Chains of at least this length", "Rounds by lag", "Log-prob gap")
    figure, (tail, lags, gaps) = plots.panels(titles, "", size=(3.8, 2.6))
    for arm in arms:
        colour = legend[arm.name]
        lengths = np.concatenate([run.rounds.chain_lengths for run in arm.runs])
        lag = np.concatenate([run.rounds["step"] - 1 - run.rounds["version"] for run in arm.runs])
        if not len(lengths):
            continue
        longer = np.bincount(lengths)[::-1].cumsum()[::-1][1:] / len(lengths)
        tail.plot(np.arange(len(longer)) + 1, longer, color=colour, marker=".")
        lags.plot(np.bincount(lag.clip(0)) / len(lag), color=colour, marker=".")
        for run in arm.runs:
            every = len(run.steps) // 200 + 1
            x, y = run.column("step")[::every], run.column("logp_gap")[::every]
            gaps.plot(x, y, color=colour, linewidth=0.8)
        aged = [run.column("samples_aged_out").sum() for run in arm.runs]
        means = f"{lengths.mean():.2f}", str(lengths.max()), f"{lag.mean():.2f}", str(lag.max())
        rows.append((arm.name, *means, f"{np.mean(aged):,.0f}"))
    tail.set(xlabel="rounds", ylabel="share")
    plots.log_scale(tail)
    lags.set_xlabel("versions behind the learner")
    gaps.set_xlabel("steps")
    headings = ("Arm", "Rounds a chain", "Longest", "Mean lag", "Most", "Samples aged out")
    picture = plots.picture(figure, "chain lengths, lags, and the sampler's log-prob gap")
    return Section("Chain lengths and staleness", "", legend, [picture], Table(headings, rows))


def samples(arms: list[Arm]) -> Section:
    excerpts = []
    for arm in arms:
        lines = arm.runs[0].lines("samples")
        for place in np.unique(np.linspace(0, len(lines) - 1, min(EXCERPTS, len(lines))).round()):
            line = lines[int(place)]
            parts = [("Prompt", _text(line["prompt"])), ("Gold answer", _text(line["answer"]))]
            pairs = list(zip(line["completions"], line["rewards"], strict=True))
            for text, reward in pairs[:MOST_COMPLETIONS]:
                parts.append(("No reward" if reward is None else f"Reward {reward:g}", _text(text)))
            excerpts.append(Excerpt(f"{arm.name}, step {line['step']}", parts))
    return Section("Samples", "A few rounds from each arm's first run.", excerpts=excerpts)


def _stack(panel: Any, steps: list[dict], parts: list[list[float]], colours: list[str]) -> None:
    """Shares of sums over seeds and over stretches of steps."""
    if not steps:
        return
    numbers = np.array([step["step"] for step in steps]) - 1
    width = numbers.max() // BINS + 1
    sums = np.zeros((numbers.max() // width + 1, len(colours)))
    np.add.at(sums, numbers // width, parts)
    shares = sums / sums.sum(1, keepdims=True).clip(1)
    edges = np.minimum(np.arange(len(sums) + 1) * width, numbers.max() + 1)
    panel.stackplot(edges, np.r_[shares, shares[-1:]].T, colors=colours, step="post")
    panel.set(xlim=(0, edges[-1]), ylim=(0, 1))


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(m, dict) and "role" in m for m in value):
        value = "\n\n".join(f"{message['role']}: {message.get('content')}" for message in value)
    text, half = str(value), MOST_CHARACTERS // 2
    if len(text) <= MOST_CHARACTERS:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
