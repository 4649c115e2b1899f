"""Training jobs on which ngu and TRL are timed. Reward workers import this, so it is light."""

import json
import random
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOW_REWARD_S = 0.1  # for each completion, as for a sandbox or a remote judge


@dataclass(frozen=True)
class Workload:
    model: str = "quarter"  # a hub id, or a shape for random weights
    data: str = "words"  # or sums, or questions
    prompts: int = 8
    samples: int = 4
    prompt_tokens: int = 100  # of words
    new_tokens: int = 64
    reward: str = "random"  # so that every group is trained; or slow, or math
    lora_rank: int = 0
    kl: float = 0.0
    dtype: Literal["auto", "float32"] = "auto"
    trl_micro_batch: int = 8
    warm_up_steps: int = 1
    steps: int = 2  # timed ones for ngu; TRL's are slower and all alike, so it takes `trl_steps`
    trl_steps: int = 1


_SUMS = Workload(SMOLLM, "sums", 16, new_tokens=24, steps=4)
_GSM8K = Workload(SMOLLM, "questions", new_tokens=128, trl_micro_batch=4)
_H100 = Workload("Qwen2.5-0.5B", prompts=64, new_tokens=512, trl_micro_batch=32, steps=4)
ON_A_CPU = {
    "base": Workload(),
    "k2": Workload(prompts=16, samples=2),
    "k64": Workload(prompts=1, samples=64),
    "long-prompts": Workload(prompts=1, prompt_tokens=2000, trl_micro_batch=1),
    "long-completions": Workload(
        prompts=1, new_tokens=2000, trl_micro_batch=1, warm_up_steps=0, steps=1
    ),
    "large-vocabulary": Workload("quarter-152k", prompts=4, trl_micro_batch=4),
    "general-path": Workload("quarter-general"),
    "lora": Workload(lora_rank=16),
    "kl": Workload(kl=0.04),
    "slow-reward": Workload(reward="slow"),
    "sums-random": _SUMS,
    "gsm8k-random": _GSM8K,
    "sums": replace(_SUMS, reward="math", steps=8),
    "gsm8k": replace(_GSM8K, reward="math", steps=3),
}
WORKLOADS = ON_A_CPU | {
    "fp32": Workload(dtype="float32"),
    "h100": _H100,
    "h100-default-batch": replace(_H100, prompts=16),
    "tiny": Workload("tiny", prompts=2, new_tokens=4, trl_micro_batch=4, steps=1),
}


def random_reward(completions: list, **_: Any) -> list[float]:
    return [random.random() for _ in completions]


def slow_reward(completions: list, **_: Any) -> list[float]:
    time.sleep(SLOW_REWARD_S * len(completions))
    return random_reward(completions)


def rows_of(workload: Workload, questions: Path | None) -> list[dict[str, Any]]:
    rng = random.Random(0)
    if workload.data == "words":
        size = workload.prompt_tokens
        texts = [" ".join(f"w{rng.randrange(1, 500)}" for _ in range(size)) for _ in range(256)]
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

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = random_model(shape, device, eos_token_id=None, bos_token_id=None)
    model.save_pretrained(folder)
    core = Tokenizer(models.WordLevel({f"w{i}": i for i in range(model.config.vocab_size)}, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # The end is a token past the model's vocabulary, so every completion has the full length.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="w0")
    tokenizer.save_pretrained(folder)
