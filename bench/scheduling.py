"""Three schedulers on heavy-tailed lengths, and the simulator's predictions of the same runs.

    python -m bench.scheduling [scripted] [vllm]

synchronous  Each batch's chains run to their ends, and then the learner steps: --staleness 0.
static       Asynchronous, but a chain belongs to one worker, fixed in advance.
ngu          Asynchronous, and each round goes to the worker that has the fewest.
"""

import argparse
import contextlib
import io
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from bench import timing
from ngu import Config
from ngu.analysis.stored import Stored
from ngu.analysis.times import Times
from ngu.pages import plots
from ngu.profile.sections import draw_timeline
from ngu.simulate.cluster import Setup, simulate
from ngu.simulate.setups import setup_of
from ngu.train import train
from ngu.workers.sampler import VllmSampler
from tests import scripted as rows
from tests import tiny
from tests.workers import scripted
from tests.workers.servers import DEVICE, Server

SCHEDULERS = ("synchronous", "static", "ngu")
ROUNDS_EACH = 8  # outstanding, for each worker
STEP_S, TRAINED_TOKEN_S, SYNC_S = 0.05, 3e-4, 0.1  # the learner has a GPU for every four workers
SIZES = {"4 workers": 4, "16 workers": 16, "64 workers": 64, "16 workers, 4 at half speed": 16}
FITTED = "16 workers, ngu"
# More runs for the simulator to predict: workers, learners and settings.
OTHERS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "K = 16, p = 0": (8, 2, {"samples_per_round": 16, "retry_prob": 0, "prompts_per_batch": 24}),
    "K = 2, p = 0.95": (8, 2, {"samples_per_round": 2, "retry_prob": 0.95, "steps": 6}),
    "S = 4": (8, 4, {"staleness": 4, "prompts_per_batch": 48}),
    "too few rounds": (32, 4, {"prompts_per_batch": 20, "steps": 30}),
    "too few learners": (32, 1, {"retry_prob": 0, "prompts_per_batch": 128, "steps": 8}),
}


def run(out: Path, scheduler: str, reward: Any, **settings: Any) -> None:
    def by_chain(_: VllmSampler, serving: list[Any], round_: Any) -> Any:
        return serving[round_.chain % len(serving)]

    quiet = {"eval_every": 0, "save_every": 0, "tensorboard": False, "reward_workers": 1}
    staleness = {"staleness": int(scheduler != "synchronous")}
    config = Config(out=str(out), sampler="vllm", **quiet | staleness | settings)
    choose = by_chain if scheduler == "static" else VllmSampler.choose
    with patch.object(VllmSampler, "choose", choose), contextlib.redirect_stdout(io.StringIO()):
        train(config, rows.prompts(20_000), reward)


def run_scripted(out: Path, scheduler: str, workers: int, learners: int, changes: dict) -> None:
    script = scripted.Script(slow_every=4 * ("half speed" in out.name))
    settings = {"prompts_per_batch": ROUNDS_EACH * workers, "max_new_tokens": 400}
    settings |= {"retry_prob": 0.75, "steps": 8}
    if scheduler == "synchronous":  # its longest chains decide its speed, so few need more steps
        settings["steps"] = 4 + 48 // workers
    settings |= changes
    with (
        scripted.servers(workers, script) as urls,
        scripted.weightless(STEP_S, TRAINED_TOKEN_S / learners, SYNC_S),
    ):
        model = str(out.parent / "model")
        run(out, scheduler, scripted.starts_with_one, model=model, vllm_urls=urls, **settings)


def measured(folder: Path) -> dict[str, float]:
    times = Times(stored := Stored(folder))
    last = stored.steps[-1]
    return {
        "tokens_per_s": round(last["sampled_tokens"] / last["wall_s"]),
        "groups_per_s": round(stored.column("groups").sum() / last["wall_s"], 2),
        **{name: round(times.shares[name], 3) for name in ("busy", "idle", "sync")},
        "learner_busy": round(times.learner_shares["learning"], 3),
    }


def predicted(fitted: Setup, folder: Path, workers: int, learners: int) -> dict[str, float]:
    """Of that run, only its settings are used. The mean over five seeds."""
    setup = replace(fitted, config=(config := Stored(folder).config), workers=workers)
    setups = [replace(setup, config=replace(config, seed=s), learners=learners) for s in range(5)]
    predictions = list(map(simulate, setups))
    return {
        "predicted_tokens_per_s": round(np.mean([p.tokens_per_s for p in predictions])),
        "predicted_idle": round(np.mean([p.idle for p in predictions]), 3),
    }


def on_scripts(root: Path, jobs: int) -> dict[str, Any]:
    tiny.save(root / "model")
    plans = {
        f"{size}, {scheduler}": (scheduler, workers, workers // 4, {})
        for size, workers in SIZES.items()
        for scheduler in SCHEDULERS
    }
    plans |= {name: ("ngu", *plan) for name, plan in OTHERS.items()}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        for done in [pool.submit(run_scripted, root / name, *plans[name]) for name in plans]:
            done.result()

    fitted, results = setup_of(Stored(root / FITTED)), {}
    # A sleeping learner cannot tell its run how many GPUs it stands for.
    speeds = replace(
        fitted.speeds, trained_token_s=fitted.speeds.trained_token_s * plans[FITTED][2]
    )
    for name, (scheduler, workers, learners, _) in plans.items():
        results[name] = measured(root / name)
        if scheduler != "static" and "half speed" not in name:  # neither is in the model
            results[name] |= predicted(
                replace(fitted, speeds=speeds), root / name, workers, learners
            )
    return results


def draw_timelines(root: Path, path: Path) -> None:
    """Sixteen workers, as the profile draws them."""
    with plots.style():
        names = ("synchronous", "ngu")
        figure, panels = plots.panels(("Synchronous NGU", "ngu"), "seconds", "workers", size=(5, 3))
        for name, panel in zip(names, panels, strict=True):
            draw_timeline(Times(Stored(root / f"16 workers, {name}")), panel)
            panel.set_xlim(0, 45)
        path.write_bytes(plots.svg(figure))


def begins_with_digits(completions: list[str]) -> list[float]:
    return [float(text[:3].isdigit()) for text in completions]


def on_vllm(root: Path, jobs: int) -> dict[str, Any]:
    """Two real workers with a tiny model that does not learn, whose lengths are geometric."""
    model = tiny.save(root / "model", hidden_size=64, head_dim=32, initializer_range=0.02)
    servers = [Server(model, root / f"log-{number}") for number in range(2)]
    settings = {"model": model, "device": DEVICE, "dtype": "float32", "lr": 0, "retry_prob": 0.75}
    settings |= {"vllm_urls": [server.url for server in servers], "prompts_per_batch": 8}
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.enter_context(contextlib.closing(server)).start()
        for server in servers:
            server.wait()
        for seed in range(3):
            for scheduler in SCHEDULERS[:: -1 if seed % 2 else 1]:
                out, length = root / f"{scheduler}-{seed}", {"steps": 20, "max_new_tokens": 200}
                run(out, scheduler, begins_with_digits, seed=seed, **length, **settings)

    fitted, results = setup_of(Stored(root / "ngu-0")), {}
    for scheduler in SCHEDULERS:
        each = [measured(root / f"{scheduler}-{seed}") for seed in range(3)]
        results[scheduler] = {name: timing.spread([e[name] for e in each]) for name in each[0]}
        if scheduler != "static":
            results[scheduler] |= predicted(fitted, root / f"{scheduler}-1", 2, 1)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parts = {"scripted": on_scripts, "vllm": on_vllm}
    parser.add_argument("parts", nargs="*", default=list(parts), choices=parts)
    parser.add_argument(
        "--jobs", type=int, default=1, help="scripted runs at once; they mostly sleep"
    )
    parser.add_argument("--keep", type=Path, help="keep the run folders here")
    parser.add_argument("--results", type=Path, default=timing.RESULTS / "scheduling.json")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in args.parts:
            results = parts[part](root := (args.keep or Path(folder)) / part, args.jobs)
            for name, result in results.items():
                print(name, result)
            timing.save(args.results, part, results)
            if part == "scripted":
                draw_timelines(root, args.results.with_name("timelines.svg"))


if __name__ == "__main__":
    main()
