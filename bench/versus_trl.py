"""The whole loop beside TRL's GRPOTrainer, in sampled tokens per second.

    python -m bench.versus_trl --questions gsm8k_train.jsonl          # the three CPU workloads
    python -m bench.versus_trl --workloads h100                       # random weights, no network

Both sides get the same model, prompts, reward and token limit, with K = 4, p = 0 and no refill.
Each run is a process of its own, the sides alternate, and the first step of each is not counted.
"""

import argparse
import contextlib
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 4
# glibc keeps freed memory for TRL, as ngu arranges for itself.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
# How TRL generates. On a GPU each is tried, and the fastest counts.
GENERATORS: dict[str, dict[str, Any]] = {
    "generate": {},
    "static-cache": {"cache_implementation": "static"},
    "continuous-batching": {"use_transformers_continuous_batching": True},
}


@dataclass(frozen=True)
class Workload:
    model: str  # a hub id, or a shape for random weights
    data: str
    prompts: int
    new_tokens: int
    random_reward: bool
    trl_micro_batch: int
    steps: int  # timed ones for ngu; TRL's are slower and all alike, so it takes `trl_steps`
    trl_steps: int


WORKLOADS = {
    "sums": Workload(SMOLLM, "sums", 16, 24, False, 8, 8, 2),
    "gsm8k": Workload(SMOLLM, "questions", 8, 128, False, 4, 3, 1),
    "gsm8k-random": Workload(SMOLLM, "questions", 8, 128, True, 4, 2, 1),
    "h100": Workload("Qwen2.5-0.5B", "words", 64, 512, True, 32, 4, 1),
    "h100-default-batch": Workload("Qwen2.5-0.5B", "words", 16, 512, True, 32, 4, 1),
    "tiny": Workload("tiny", "words", 2, 4, True, 4, 1, 1),
}


def random_reward(completions: list, **_: Any) -> list[float]:
    return [random.random() for _ in completions]


def rows_of(workload: Workload, questions: Path | None) -> list[dict[str, Any]]:
    rng = random.Random(0)
    if workload.data == "words":
        texts = [" ".join(f"w{rng.randrange(1, 500)}" for _ in range(100)) for _ in range(1024)]
        return [{"prompt": text, "answer": "0"} for text in texts]
    if workload.data == "sums":
        terms = [[rng.randrange(10 ** rng.randint(1, 3)) for _ in "ab"] for _ in range(1024)]
        pairs = [(f"What is {a} + {b}?", str(a + b)) for a, b in terms]
    else:
        assert questions is not None
        pairs = [(r["question"], r["answer"]) for r in map(json.loads, questions.open())][:1024]
    return [{"prompt": [{"role": "user", "content": q}], "answer": a} for q, a in pairs]


def save_random_model(shape: str, folder: Path) -> None:
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from bench.shapes import random_model

    model = random_model(shape, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    model.save_pretrained(folder)
    core = Tokenizer(models.WordLevel({f"w{i}": i for i in range(model.config.vocab_size)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="w0", pad_token="w0").save_pretrained(
        folder
    )


def run_ngu(workload: Workload, model: str, rows: list, reward: Any, out: Path, seed: int) -> dict:
    from ngu import Config
    from ngu.train import train

    config = Config(
        model=model,
        out=str(out),
        prompts_per_batch=workload.prompts,
        samples_per_round=SAMPLES,
        retry_prob=0,
        refill=False,
        max_new_tokens=workload.new_tokens,
        steps=1 + workload.steps,
        eval_every=0,
        seed=seed,
    )
    workers = [0]

    def watch() -> None:
        while True:
            with contextlib.suppress(psutil.Error):
                children = psutil.Process().children(recursive=True)
                workers.append(sum(child.memory_info().rss for child in children))
            time.sleep(2)

    threading.Thread(target=watch, daemon=True).start()
    train(config, rows, reward)
    first, *_, last = map(json.loads, (out / "metrics.jsonl").open())
    tokens, trained = (last[key] - first[key] for key in ("sampled_tokens", "trained_tokens"))
    return {
        "tokens": tokens,
        "s": last["wall_s"] - first["wall_s"],
        "trained_share": trained / tokens,
        "reward_workers_gb": max(workers) / 1e9,
    }


def run_trl(
    workload: Workload, model: str, rows: list, reward: Any, out: Path, seed: int, generator: str
) -> dict:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    on_gpu = torch.cuda.is_available()
    marks: list[tuple[float, int]] = []
    sampled = [0]

    def counting_reward(completions: list, completion_ids: list, answer: list, **_: Any) -> list:
        sampled[0] += sum(map(len, completion_ids))
        return reward(completions=completions, answer=answer)

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            marks.append((time.perf_counter(), sampled[0]))

    config = GRPOConfig(
        output_dir=str(out),
        num_generations=SAMPLES,
        per_device_train_batch_size=workload.trl_micro_batch,
        gradient_accumulation_steps=workload.prompts * SAMPLES // workload.trl_micro_batch,
        max_completion_length=workload.new_tokens,
        max_steps=1 + workload.trl_steps,
        # Without bf16 instructions, autocast is many times slower than fp32.
        bf16=on_gpu or torch.cpu._is_avx512_bf16_supported(),
        # Pure bf16 weights lose small updates, but they are TRL's fastest setting on a GPU.
        model_init_kwargs={"dtype": torch.bfloat16 if on_gpu else torch.float32},
        gradient_checkpointing=False,
        use_cpu=not on_gpu,
        report_to="none",
        save_strategy="no",
        seed=seed,
        **GENERATORS[generator],
    )
    dataset = Dataset.from_list(rows)
    GRPOTrainer(model, counting_reward, config, dataset, callbacks=[Clock()]).train()
    return {"tokens": marks[-1][1] - marks[0][1], "s": marks[-1][0] - marks[0][0]}


def one_side(args: argparse.Namespace) -> None:
    import torch

    from ngu.rewards import math_reward

    workload = WORKLOADS[args.workloads[0]]
    reward = random_reward if workload.random_reward else math_reward
    with tempfile.TemporaryDirectory() as out:
        shared = (
            workload,
            args.model,
            rows_of(workload, args.questions),
            reward,
            Path(out),
            args.seed,
        )
        result = run_ngu(*shared) if args.side == "ngu" else run_trl(*shared, args.side)
    result["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    if torch.cuda.is_available():
        result["peak_gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
    result["tokens_per_s"] = result["tokens"] / result["s"]
    print("\n" + json.dumps({name: round(value, 3) for name, value in result.items()}))


def measure(name: str, side: str, model: str, seed: int, args: argparse.Namespace) -> dict:
    command = [sys.executable, "-m", "bench.versus_trl", "--workloads", name, "--side", side]
    command += ["--model", model, "--seed", str(seed), f"--questions={args.questions}"]
    environment = os.environ | ({} if side == "ngu" else KEEP_MEMORY)
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=args.timeout_s
        )
        failure = {"failed": done.stderr.strip()[-300:]}
        result = failure if done.returncode else json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        result = {"failed": f"not done in {args.timeout_s} s"}
    print(name, side, result, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:3])
    parser.add_argument("--questions", type=Path, help="GSM8K's training set, as JSON Lines")
    parser.add_argument("--generators", nargs="+", choices=GENERATORS, default=["generate"])
    parser.add_argument("--pairs", type=int, default=2)
    parser.add_argument("--timeout-s", type=float, help="for each run")
    parser.add_argument("--results", type=Path, default=Path("bench/results/versus_trl.json"))
    for name, kind in [("--side", str), ("--model", str), ("--seed", int)]:
        parser.add_argument(name, type=kind, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        return one_side(args)
    if not args.questions and any(WORKLOADS[name].data == "questions" for name in args.workloads):
        parser.error("the GSM8K workloads need --questions")

    from bench import timing

    for name in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            model = WORKLOADS[name].model
            if model != SMOLLM:
                save_random_model(model, Path(folder))
                model = folder
            pairs, ratios = [], []
            for seed in range(args.pairs):
                sides = ["ngu", *args.generators][:: -1 if seed % 2 else 1]
                runs = {side: measure(name, side, model, seed, args) for side in sides}
                best = max(runs[side].get("tokens_per_s", 0) for side in args.generators)
                if "failed" in runs["ngu"] or not best:
                    sys.exit(f"{name} could not be compared")
                pairs.append(runs)
                ratios.append(runs["ngu"]["tokens_per_s"] / best)
                timing.save(args.results, name, {"speedup": timing.spread(ratios), "pairs": pairs})
        print(name, "speed-up over TRL:", timing.spread(ratios))


if __name__ == "__main__":
    main()
