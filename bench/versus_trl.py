"""The whole loop beside TRL's GRPOTrainer, in sampled tokens per second.

    python -m bench.versus_trl --questions gsm8k_train.jsonl          # every CPU workload
    python -m bench.versus_trl --workloads h100                       # random weights, no network

Both sides get the same model, prompts, reward and token limit, with p = 0 and no refill. Each run
is a process of its own, the sides alternate, and warm-up steps are not counted.
"""

import argparse
import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from bench import workloads
from bench.workloads import ON_A_CPU, SMOLLM, WORKLOADS, Workload, rows_of, save_random_model

# glibc keeps freed memory for TRL, as ngu arranges for itself.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
# How TRL generates. On a GPU each is tried, and the fastest counts.
GENERATORS: dict[str, dict[str, Any]] = {
    "generate": {},
    "static-cache": {"cache_implementation": "static"},
    "continuous-batching": {"use_transformers_continuous_batching": True},
}


def run_ngu(workload: Workload, model: str, rows: list, reward: Any, out: Path, seed: int) -> dict:
    from ngu import Config
    from ngu.train import train

    config = Config(
        model=model,
        out=str(out),
        prompts_per_batch=workload.prompts,
        samples_per_round=workload.samples,
        retry_prob=0,
        refill=False,
        max_new_tokens=workload.new_tokens,
        steps=workload.warm_up_steps + workload.steps,
        lora_rank=workload.lora_rank,
        kl=workload.kl,
        dtype=workload.dtype,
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
    start = dict.fromkeys(("wall_s", "sampled_tokens", "trained_tokens"), 0)
    first, *timed = [start, *map(json.loads, (out / "metrics.jsonl").open())][-1 - workload.steps :]
    seconds, tokens, trained = (timed[-1][key] - first[key] for key in start)
    return {
        "tokens": tokens,
        "s": seconds,
        "trained_share": trained / tokens,
        "least_flops": least_flops(workload, model, timed, tokens, trained),
        "reward_workers_gb": max(workers) / 1e9,
    }


def least_flops(workload: Workload, model: str, steps: list, tokens: int, trained: int) -> int:
    """Of the products with weights, if no prefix is computed twice. Attention comes on top."""
    from transformers import AutoConfig

    from bench.shapes import matrix_parameters

    layers, head = matrix_parameters(AutoConfig.from_pretrained(model))
    learner_pass = 2 * (layers * sum(step["packed_tokens"] for step in steps) + head * trained)
    passes = 1 + (2 if workload.lora_rank else 3) + bool(workload.kl)  # the first is the sampler's
    return passes * learner_pass + 2 * (layers + head) * (tokens - trained)


def run_trl(
    workload: Workload, model: str, rows: list, reward: Any, out: Path, seed: int, generator: str
) -> dict:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    on_gpu = torch.cuda.is_available()
    # Without bf16 instructions, bf16 is many times slower than fp32.
    bf16 = workload.dtype == "auto" and (on_gpu or torch.cpu._is_avx512_bf16_supported())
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

        on_train_begin = on_step_end

    config = GRPOConfig(
        output_dir=str(out),
        num_generations=workload.samples,
        per_device_train_batch_size=workload.trl_micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.samples // workload.trl_micro_batch,
        max_completion_length=workload.new_tokens,
        max_steps=workload.warm_up_steps + workload.trl_steps,
        beta=workload.kl,
        bf16=bf16,
        # Pure bf16 weights lose small updates, but they are TRL's fastest setting.
        model_init_kwargs={"dtype": torch.bfloat16 if bf16 else torch.float32},
        gradient_checkpointing=False,
        use_cpu=not on_gpu,
        report_to="none",
        save_strategy="no",
        seed=seed,
        **GENERATORS[generator],
    )
    dataset, rank = Dataset.from_list(rows), workload.lora_rank
    lora = LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM") if rank else None
    GRPOTrainer(
        model, counting_reward, config, dataset, callbacks=[Clock()], peft_config=lora
    ).train()
    first, last = marks[workload.warm_up_steps], marks[-1]
    return {"tokens": last[1] - first[1], "s": last[0] - first[0]}


def one_side(args: argparse.Namespace) -> None:
    import torch

    from ngu.rewards import math_reward

    workload = WORKLOADS[args.workloads[0]]
    rewards = {
        "math": math_reward,
        "random": workloads.random_reward,
        "slow": workloads.slow_reward,
    }
    with tempfile.TemporaryDirectory() as out:
        shared = (
            workload,
            args.model,
            rows_of(workload, args.questions),
            rewards[workload.reward],
            Path(out),
            args.seed,
        )
        result = run_ngu(*shared) if args.side == "ngu" else run_trl(*shared, args.side)
    result["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    if torch.cuda.is_available():
        result["peak_gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
    if args.side == "ngu":
        from bench.timing import ceilings
        from ngu import Config, hardware

        target = hardware.choose(Config(dtype=workload.dtype))
        floor_s = result.pop("least_flops") / ceilings(*target)[0]
        result["times_floor"] = result["s"] / floor_s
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
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(ON_A_CPU))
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
