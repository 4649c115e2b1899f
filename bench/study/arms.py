"""What the study compares. Each arm is a few settings of the one loop."""

from typing import Any

BATCH = {"tiny": 256, "smollm2": 32}  # N x K

_SHARED = {
    "samples_per_round": 4,
    "steps": 100_000,
    "device": "cpu",
    "dtype": "float32",
    "reward_workers": 1,
    "save_every": 0,
    "tensorboard": False,
}
SETTINGS: dict[str, dict[str, Any]] = {
    "tiny": _SHARED
    | {
        "reward": "bench.study.reward:exact",
        "max_new_tokens": 7,
        "max_sampled_tokens": 560_000,
        "eval_every": 0,
    },
    "smollm2": _SHARED
    | {"max_new_tokens": 24, "max_sampled_tokens": 11_000, "staleness": 2, "eval_samples": 2},
}

ARMS: dict[str, dict[str, Any]] = {
    **{f"K={k}": {"samples_per_round": k, "retry_prob": 0} for k in (4, 8, 16, 32)},
    **{f"p={p}": {"retry_prob": p} for p in (0.5, 0.75, 0.95, "auto")},
    "curriculum": {"retry_prob": 0, "curriculum": True, "prompts_per_batch": 32},
    "synchronous K=4": {"retry_prob": 0, "staleness": 0},
    "synchronous NGU": {"retry_prob": 0.75, "staleness": 0},
    "Reinforce-Ada-Seq": {"retry_prob": 1, "max_rounds": 8, "staleness": 0, "advantage": "ada_seq"},
    # These matter only to long chains, so they vary the paper's p.
    **{f"T={age}": {"retry_prob": 0.95, "max_age": age} for age in (1, 8, 16)},
    **{mode: {"retry_prob": 0.95, "advantage": mode} for mode in ("no_rescale", "downsample")},
}

MAIN = ("K=4", "K=8", "K=16", "K=32", "p=0.5", "p=0.75", "p=0.95")  # each has its rate tuned
# The others take the learning rate of a main arm.
VARIANTS = {
    **dict.fromkeys(("curriculum", "synchronous K=4"), "K=4"),
    **dict.fromkeys(("synchronous NGU", "Reinforce-Ada-Seq"), "p=0.75"),
    **dict.fromkeys(("T=1", "T=8", "T=16", "no_rescale", "downsample"), "p=0.95"),
}
