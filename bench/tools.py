"""The commands that read a run, on a long one, and the Manufactoria grader.

python -m bench.tools [manufactoria] [pages] [simulate] [recording]
"""

import contextlib
import io
import json
import random
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from bench import timing
from ngu import Config
from ngu.manufactoria import has
from ngu.manufactoria.grade import per_test
from ngu.run.record import Record
from ngu.train import train
from tests import tiny
from tests.manufactoria.test_has import solution
from tests.manufactoria.test_machine import random_nodes, written
from tests.scripted import lines, prompts
from tests.workers.scripted import starts_with_one

ROUNDS, WORKERS, STEPS, EVALUATIONS = 1_000_000, 64, 20_000, 200
# It could end, so it is not rejected early, and on most tapes it runs to the step limit.
LOOPING = """START start:
    NEXT paint
PAINTER_RED paint:
    NEXT other
PULLER_YG other:
    [Y] other
    [G] other
    [EMPTY] pull
PULLER_RB pull:
    [R] paint
    [B] paint
    [EMPTY] end
END end"""


def manufactoria(_: Path) -> dict[str, Any]:
    """Programs a second, each on all tests of a problem, in rounds of 16."""
    rng, problems = random.Random(0), has.family()[::9]
    kinds = {
        "correct": solution,
        "random, 20 nodes": lambda _: written(random_nodes(rng, 20)),
        "random, 600 nodes": lambda _: written(random_nodes(rng, 600)),
        "always to the step limit": lambda _: LOOPING,
    }
    results = {}
    for name, write in kinds.items():
        rounds = [([write(p) for _ in range(16)], [p.tests()] * 16) for p in problems]
        started = time.perf_counter()
        for programs, tests in rounds:
            per_test(programs, tests)
        results[name] = round(16 * len(rounds) / (time.perf_counter() - started))
    return results


def pages(folder: Path) -> dict[str, Any]:
    _write_long_run(folder)
    commands = {"profile": [], "report": ["--out", str(folder / "report.html")], "simulate": []}
    return {
        name: timing.command([sys.executable, "-m", f"ngu.{name}", str(folder), *flags])
        for name, flags in commands.items()
    }


def simulate(_: Path) -> dict[str, Any]:
    sizes = ["--workers=1024", "--learners=256", "--prompts-per-batch=4096", "--staleness=2"]
    return {"1,024 workers": timing.command([sys.executable, "-m", "ngu.simulate", *sizes])}


def recording(folder: Path) -> dict[str, Any]:
    """Time inside the methods that write the logs, TensorBoard's and the display's included."""
    spent = dict.fromkeys(("round", "completions", "step"), 0.0)

    def clocked(name: str) -> Any:
        def method(*arguments: Any) -> None:
            started = time.perf_counter()
            original(*arguments)
            spent[name] += time.perf_counter() - started

        original = getattr(Record, name)
        return method

    model, out = tiny.save(folder / "model"), folder / "run"
    config = Config(model, out=str(out), max_new_tokens=64, steps=30, eval_every=0)
    with (
        patch.multiple(Record, **{n: clocked(n) for n in spent}),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        train(config, prompts(999), starts_with_one)
    steps = lines(out, "metrics")
    return {
        "us_a_round": round(1e6 * spent["round"] / sum(step["rounds"] for step in steps)),
        "us_a_step": round(1e6 * (spent["step"] + spent["completions"]) / len(steps)),
        "share_of_a_toy_models_run": round(sum(spent.values()) / steps[-1]["wall_s"], 4),
    }


def _write_long_run(folder: Path) -> None:
    rng = np.random.default_rng(0)
    (folder / "config.toml").write_text(Config(sampler="vllm", prompts_per_batch=32).to_toml())
    lengths = rng.lognormal(6, 1, (ROUNDS, 4)).clip(1, 8192).astype(int)
    rewards = (rng.random((ROUNDS, 4)) < rng.beta(0.4, 0.6, (ROUNDS, 1))).astype(float)
    chain = number = 0
    with (folder / "rounds.jsonl").open("w") as file:
        for i, (sizes, scores) in enumerate(zip(lengths.tolist(), rewards.tolist(), strict=True)):
            step, end = i * STEPS // ROUNDS, 90 + i / 20
            start, passed = round(end - max(sizes) / 100, 6), sum(scores)
            decision = "train" if passed else "retry" if i % 4 else "give_up"
            line = {"step": step + 1, "chain": chain, "prompt": chain % 50_000, "round": number}
            line |= {"version": max(step - 1, 0), "worker": i % WORKERS, "rewards": scores}
            line |= {"lengths": sizes, "queued_s": start, "started_s": start, "finished_s": end}
            line |= {"judged_s": end, "decision": decision, "reason": "failed"}
            if passed:
                line |= {"reason": "contrast", "baseline": 0.25, "advantages": scores}
            file.write(json.dumps(line) + "\n")
            chain, number = (chain, number + 1) if decision == "retry" else (chain + 1, 0)

    counts = ("groups", "solved", "retried", "given_up", "no_contrast", "samples_aged_out")
    usual = dict.fromkeys(counts, 9) | {"learner_s": 1.5, "sync_s": 0.1, "logp_gap": 0.01}
    part = dict.fromkeys(("groups", "trained_samples", "tokens"), 9)
    usual["composition"] = dict.fromkeys("abcd", part)
    outcome = {"passes": "01" * 16, "reward": 0.5, "tests": [], "label": "a"}
    scores = {"problems": 128, "pass@1": 0.5}
    evaluation = scores | {"buckets": dict.fromkeys("abcd", scores), "overlap": 0}
    evaluation["outcomes"] = [outcome | {"key": str(key)} for key in range(128)]
    sample = {
        "prompt": "p" * 500,
        "answer": "1",
        "completions": ["c" * 2000] * 4,
        "rewards": [0] * 4,
    }
    totals = ("sampled_tokens", "trained_tokens")
    logs = {
        "metrics": [
            usual | {"step": n, "wall_s": 90 + 2.5 * n} | dict.fromkeys(totals, n * 100_000)
            for n in range(1, STEPS + 1)
        ],
        "eval": [evaluation | {"step": n} for n in range(0, STEPS + 1, STEPS // EVALUATIONS)],
        "samples": [sample | {"step": n} for n in range(1, STEPS + 1)],
    }
    for name, records in logs.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))


if __name__ == "__main__":
    timing.run_parts(__doc__, [manufactoria, pages, simulate, recording], "tools.json")
