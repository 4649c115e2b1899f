"""What users wait for around training, each through the real command, and a long run's memory.

python -m bench.commands [helps] [dry_run] [start] [evaluation] [memory]
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from bench import data, timing
from ngu import Config
from tests import tiny
from tests.scripted import lines, prompts

COMMANDS = ("train", "evaluate", "report", "profile", "simulate", "compare")
LONG_RUN_STEPS = 2000
# It notes when it is called, which with one new token is just after the first is drawn.
REWARD = """
import pathlib, random, time

def mine(completions, **_):
    with pathlib.Path(__file__).with_name("calls").open("a") as calls:
        print(time.time(), file=calls)
    return [random.random() for _ in completions]
"""


def ngu(command: str, *flags: object) -> list[str]:
    return [sys.executable, "-m", f"ngu.{command}", *map(str, flags)]


def helps(_: Path) -> dict[str, Any]:
    return {
        name: timing.spread([timing.command(ngu(name, "--help"))["s"] for _ in range(5)])
        for name in COMMANDS
    }


def dry_run(folder: Path) -> dict[str, Any]:
    results = {}
    for rows in (100, 100_000):
        data.write(path := folder / "questions.csv", rows)
        results[f"{rows} rows"] = timing.command(ngu("train", "--data", path, "--dry-run"))
    imports = f"import transformers as t; t.AutoTokenizer.from_pretrained({Config.model!r})"
    return results | {
        "loading the tokenizer alone": timing.command([sys.executable, "-c", imports])
    }


def start(folder: Path) -> dict[str, Any]:
    """To the first token, afresh and on resuming, and the save in between."""
    data.write(path := folder / "questions.csv", 1000)
    (folder / "reward.py").write_text(REWARD)
    flags = ["--data", path, "--reward", f"{folder}/reward.py:mine", "--eval-every=0"]
    flags += ["--max-new-tokens=1", "--prompts-per-batch=1", "--staleness=0"]

    def first_token_s(*flags: object) -> float:
        (calls := folder / "calls").unlink(missing_ok=True)
        started = time.time()
        timing.command(ngu("train", *flags))
        return round(float(calls.read_text().split()[0]) - started, 2)

    results = {}
    for rank in (0, 16):
        out = folder / f"run-{rank}"
        fresh_s = first_token_s(*flags, "--lora-rank", rank, "--steps=1", "--out", out)
        resumed_s = first_token_s("--resume", "--steps=2", "--out", out)
        saves = [event["for_s"] for event in lines(out, "events") if event["kind"] == "save"]
        files = (out / "checkpoint-2").rglob("*.*")
        size = sum(file.stat().st_size for file in files if file.parent.name != "merged")
        results[f"LoRA rank {rank}"] = {
            "first_token_s": fresh_s,
            "resumed_first_token_s": resumed_s,
            "save_s": timing.spread(saves),
            "checkpoint_gb": round(size / 1e9, 3),
            "bare_write_s": _bare_write_s(folder / "bare", size),
        }
    return results


def _bare_write_s(path: Path, size: int) -> float:
    block, started = os.urandom(1 << 20), time.perf_counter()
    with path.open("wb", buffering=0) as file:
        file.writelines(block for _ in range(size >> 20))
        os.fsync(file.fileno())
    return round(time.perf_counter() - started, 2)


def evaluation(folder: Path) -> dict[str, Any]:
    results = {}
    for problems, samples in ((8, 4), (128, 4), (8, 64)):
        data.write(path := folder / "questions.csv", problems)
        flags = ["--data", path, "--samples", samples, "--max-new-tokens=24"]
        results[f"{problems} x {samples}"] = timing.command(ngu("evaluate", Config.model, *flags))
    return results


def memory(folder: Path) -> dict[str, Any]:
    """Of all its processes, with retries, evaluations and saves, and lengths that vary."""
    sizes = {"hidden_size": 192, "intermediate_size": 1024, "head_dim": 32}  # past a toy's path
    model, out = tiny.save(folder / "model", **sizes), folder / "run"
    (path := folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, prompts(999))))
    flags = ["--model", model, "--data", path, "--out", out, "--steps", LONG_RUN_STEPS]
    flags += ["--reward=tests.workers.scripted:starts_with_one", "--lr=1e-9"]
    flags += ["--prompts-per-batch=2", "--max-new-tokens=12", "--eval-samples=1"]
    samples: dict[int, list[float]] = {}  # by each 500 steps
    with psutil.Popen(ngu("train", *flags), stdout=subprocess.DEVNULL) as trainer:
        while True:
            time.sleep(1)
            log = out / "metrics.jsonl"
            step = log.read_bytes().count(b"\n") if log.exists() else 0
            if trainer.poll() is not None or step == LONG_RUN_STEPS:
                break
            if step:
                family = [trainer, *trainer.children(recursive=True)]
                megabytes = sum(process.memory_info().rss for process in family) / 1e6
                samples.setdefault(step // 500 * 500, []).append(megabytes)
    assert trainer.returncode == 0
    results = {f"mb from step {n}": round(statistics.median(mb), 1) for n, mb in samples.items()}
    pages = {"report": ["--out", folder / "report.html"], "profile": []}
    return results | {name: timing.command(ngu(name, out, *more)) for name, more in pages.items()}


if __name__ == "__main__":
    timing.run_parts(__doc__, [helps, dry_run, start, evaluation, memory], "commands.json")
