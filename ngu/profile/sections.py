"""The profile's tables and figures."""

from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from ngu.analysis.spans import depth
from ngu.analysis.times import Times, WorkerTime
from ngu.pages import plots
from ngu.pages.page import Section, Table
from ngu.profile import tokens

ROUND_COLOURS = ("#9ecae1", "#fdd870", "#f69336", "#d7301f", "#67001f")
TRACK_COLOURS = {"step": "#009e73", "sync": "#7b4fd0", "evaluation or saving": "#777777"}
PIXELS = 1000
MOST_STRIPS = 64
MOST_ROWS = 16  # of the table of workers
GPU_FIGURES = {"utilisation": "Utilisation", "memory_gb": "Memory, GB", "power_w": "Power, W"}


def timeline(times: Times) -> Section:
    workers = times.workers[:MOST_STRIPS]
    figure, [panel] = plots.panels([""], "seconds", size=(11.3, max(4.2, len(workers) / 7)))
    most = draw_timeline(times, panel)
    panel.axvspan(times.end_s, times.last_s, color="white", alpha=0.6, linewidth=0)
    note = (
        f"Each worker's rounds in flight, up to {most:.0f}, coloured by their place in their "
        "chain. A round is logged when it is judged, so the faded end is incomplete and is left "
        "out of the shares."
    )
    if len(workers) < len(times.workers):
        note += f" These are the first {len(workers)} of {len(times.workers)} workers."
    legend = dict(zip(tokens.ROUND_NAMES, ROUND_COLOURS, strict=True)) | TRACK_COLOURS
    return Section(
        "Timeline", note, legend, [plots.picture(figure, "each worker's rounds in time")]
    )


def workers(times: Times) -> Section:
    def row(name: str, shares: dict[str, float], in_flight: float, rate: float) -> tuple[str, ...]:
        return name, *(f"{s:.1%}" for s in shares.values()), f"{in_flight:.1f}", f"{rate:,.0f}"

    each = sorted(times.workers, key=lambda worker: -worker.shares["idle"])
    if len(each) > MOST_ROWS:
        each = each[: MOST_ROWS // 2] + each[-MOST_ROWS // 2 :]
    rate = sum(worker.tokens for worker in times.workers) / times.end_s
    in_flight = sum(w.rounds_in_flight * w.service_s for w in times.workers) / times.end_s
    rows = [row("all", times.shares, in_flight, rate)]
    note = "A worker is busy while it has a round and is not paused."
    if len(each) > 1:
        rows += [
            row(str(w.number), w.shares, w.rounds_in_flight, w.tokens / w.service_s) for w in each
        ]
        note += (
            f" Imbalance: the fastest made {times.imbalance:.2f} times the mean tokens a second."
        )
    if len(each) < len(times.workers):
        note += " Only the most and the least idle are listed."
    headings = ("Worker", *times.shares, "rounds in flight", "tokens/s")
    return Section("Workers", note, table=Table(headings, rows))


def waits(times: Times) -> Section:
    learner_waits = times.learner_waits
    edges = np.linspace(0, times.last_s, min(200, len(times.queued)) + 1)
    titles = ("The learner's wait for each batch, s", "Rounds waiting", "Mean wait of a round, s")
    figure, (learner, depths, ages) = plots.panels(titles, "seconds", size=(3.8, 2.4))
    learner.plot(np.arange(len(learner_waits)) + 1, learner_waits, color=TRACK_COLOURS["step"])
    learner.set_xlabel("steps")
    lines = {"in the queue": times.queued, "to be judged": times.unjudged}
    legend, rows = plots.colours(lines), [_spread("The learner, for a batch", learner_waits, "-")]
    for name, stretches in lines.items():
        waited_s, bins = (
            stretches[:, 1] - stretches[:, 0],
            np.searchsorted(edges[1:-1], stretches[:, 1]),
        )
        depths.plot(edges[1:], depth(stretches, edges), color=legend[name])
        counts, sums = np.bincount(bins), np.bincount(bins, waited_s)
        seen = np.flatnonzero(counts)
        ages.plot(edges[1:][seen], sums[seen] / counts[seen], color=legend[name])
        rows.append(_spread(f"A round, {name}", waited_s, f"{waited_s.sum() / times.last_s:.1f}"))
    for panel in (learner, depths, ages):
        panel.set_ylim(bottom=0)
    shares = ", ".join(f"{share:.0%} {name}" for name, share in times.learner_shares.items())
    note = (
        f"The learner's time: {shares}. The loop's wait for rewards: {times.reward_wait_share:.0%}."
    )
    table = Table(("Wait, s", "median", "95th percentile", "longest", "mean depth"), rows)
    return Section("Waits", note, legend, [plots.picture(figure, "waits and queue depth")], table)


def chains(times: Times) -> Section:
    tail = tokens.tail(times.run)
    figure, [panel] = plots.panels([""], "rounds", "share of chains this long", size=(6, 2.8))
    legend, shown = plots.colours(("measured", "closed form")), len(tail.measured) + 1
    for values, (name, colour) in zip((tail.measured, tail.predicted), legend.items(), strict=True):
        form = "o" if name == "measured" else "-"
        panel.plot(np.arange(len(values[:shown])) + 1, values[:shown], form, color=colour, ms=4)
    plots.log_scale(panel)
    expected = tail.predicted[: len(tail.measured)].sum()  # as far as any chain has got
    note = (
        f"A chain has {tail.measured.sum():.2f} rounds on average, against "
        f"{expected:.2f} by the closed form, for the run's own pass rates and its p of "
        f"{tail.retry_share:.2f}. The longest has {times.run.rounds['round'].max() + 1}."
    )
    return Section("Rounds per chain", note, legend, [plots.picture(figure, "chain lengths")])


def spending(fates: dict[str, float]) -> Section:
    return Section("Tokens", table=Table(list(fates), [[f"{s:.1%}" for s in fates.values()]]))


def costliest(times: Times) -> Section:
    headings = ("Row", "tokens", "share", "chains", "rounds", "groups", "prompt, if it was retried")
    return Section("Costliest prompts", table=Table(headings, tokens.costliest(times.run.rounds)))


def gpus(times: Times) -> Section:
    readings = defaultdict(list)
    for reading in times.run.gpus:
        readings[f"GPU {reading['gpu']}"].append([reading.get(n) for n in ("at_s", *GPU_FIGURES)])
    if not readings:
        return Section("GPUs", "None was recorded.")
    legend, rows = plots.colours(readings), []
    figure, panels = plots.panels(list(GPU_FIGURES.values()), "seconds", size=(3.8, 2.4))
    for name, lines in readings.items():
        values = np.array(lines, float)
        points = np.array([part.mean(0) for part in np.array_split(values, min(len(values), 300))])
        for column, panel in enumerate(panels, 1):
            panel.plot(points[:, 0], points[:, column], color=legend[name], linewidth=1)
        figures = values[:, 1].mean() * 100, values[:, 2].max(), values[:, 3].mean()
        rows.append((name, *("-" if np.isnan(value) else f"{value:.0f}" for value in figures)))
    table = Table(("", "mean utilisation, %", "peak memory, GB", "mean power, W"), rows)
    picture = plots.picture(figure, "each GPU's utilisation, memory and power")
    return Section("GPUs", "Those of the trainer's machine.", legend, [picture], table)


def _spread(name: str, values: np.ndarray, last: str) -> tuple[str, ...]:
    points = np.quantile(values, [0.5, 0.95, 1]) if len(values) else [0, 0, 0]
    return name, *(f"{point:.3g}" for point in points), last


def draw_timeline(times: Times, panel: Axes) -> float:
    """Returns the rounds in flight that fill a worker's strip."""
    workers = times.workers[:MOST_STRIPS]
    image, most = _strips(times, workers, max(240 // len(workers), 10))
    labels = [*(str(worker.number) for worker in workers), "learner"]
    extent = (0, times.last_s, len(labels), 0)
    panel.imshow(image, aspect="auto", interpolation="none", extent=extent)
    panel.set_yticks(np.arange(len(labels)) + 0.75, labels, fontsize=9 if len(labels) < 12 else 7)
    panel.grid(False)
    return most


def _strips(times: Times, workers: list[WorkerTime], height: int) -> tuple[np.ndarray, float]:
    """An image, so that a million rounds cost no more to draw than a hundred; and its top depth."""
    edges = np.linspace(0, times.last_s, PIXELS + 1)
    classes = tokens.round_class(times.run.rounds["round"])
    depths = np.zeros((len(workers), len(ROUND_COLOURS), PIXELS))  # of the classes up to each
    for row, worker in zip(depths, workers, strict=True):
        stretches, own_classes = times.generating[worker.places], classes[worker.places]
        for c in range(len(row)):
            row[c] = depth(stretches[own_classes <= c], edges)
    most = max(depths.max(), 1e-9)
    levels = most * (np.arange(height)[::-1, None] + 0.5) / (height - 1)
    palette = np.array([*map(to_rgb, ROUND_COLOURS), (1, 1, 1)])
    strips = palette[(levels > depths[:, :, None]).sum(1)]  # [workers, height, PIXELS, 3]
    learner = np.ones((height, PIXELS, 3))
    tracks = times.learning, times.sync, np.concatenate([times.evaluation, times.saving])
    for stretches, colour in zip(tracks, TRACK_COLOURS.values(), strict=True):
        learner[height // 2 :] -= depth(stretches, edges)[:, None] * (1 - np.array(to_rgb(colour)))
    return (255 * np.concatenate([*strips, learner]).clip(0, 1)).astype(np.uint8), float(most)
