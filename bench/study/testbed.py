"""A model of 100,000 parameters, half taught to do a sum, and data on which RL can finish the job.

Numbers have 1 to 6 digits, written lowest first and padded with zeros. Long ones are rare in
pretraining, which makes a ladder of difficulty. There is one right answer of 7 tokens, so a
problem's pass rate is that answer's probability, and evaluation has no sampling noise.
"""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from tests import tiny
from tests.scripted import TOKENS

Row = dict[str, str]

DIGITS = range(1, 7)
ANSWER_TOKENS = 7
PRETRAINING_WEIGHTS = (8, 8, 4, 1, 0.12, 0.015)
PRETRAINED_AT = 0.6  # the pass rate on three digits at which pretraining stops
BUCKETS = {"easy": 0.3, "medium": 0.03, "hard": 0.003, "extra hard": 0.0}  # least initial rates
POOL_WEIGHTS = (4, 13, 6, 6, 1.2, 0.3)  # of each length, among candidates for the buckets
UNSEEN = (75, 75, 75, 75)  # problems in each bucket
STREAM = 26_000  # more than a run draws; all lengths are equally common


@dataclass(frozen=True)
class Task:
    adds: bool  # or else it subtracts
    pool: tuple[int, ...]  # prompts in each bucket

    def draw(self, rng: random.Random, digits: int) -> Row:
        a, b = (rng.randrange(10 ** (digits - 1) * (digits > 1), 10**digits) for _ in range(2))
        a, b, result = (a, b, a + b) if self.adds else (max(a, b), min(a, b), abs(a - b))
        prompt = f"{a:06}"[::-1] + ("+" if self.adds else " ") + f"{b:06}"[::-1] + "="
        return {"prompt": prompt, "answer": f"{result:07}"[::-1]}

    def data(self, folder: Path, regime: str) -> tuple[list[Row], list[Row]]:
        """The prompts to train on, and others that no run trains on."""
        rng = random.Random(0)
        drawn = [self.draw(rng, n) for n in rng.choices(DIGITS, POOL_WEIGHTS, k=10_000)]
        rows = list({row["prompt"]: row for row in drawn}.values())
        buckets = Examiner(folder, {"all": rows}).buckets["all"].values()
        pool, unseen = [], []
        for chosen, trained, held in zip(buckets, self.pool, UNSEEN, strict=True):
            members = [row for row, is_in in zip(rows, chosen, strict=True) if is_in]
            assert len(members) >= trained + held
            pool += members[:trained]
            unseen += members[trained : trained + held]
        if regime == "pool":
            return pool, unseen
        taken = {row["prompt"] for row in unseen}
        stream = (self.draw(rng, rng.choice(DIGITS)) for _ in range(STREAM))
        return [row for row in stream if row["prompt"] not in taken], unseen

    def pretrain(self, folder: Path) -> None:
        rng = random.Random(0)
        torch.manual_seed(0)
        sizes = {"n_embd": 64, "n_inner": 256, "n_layer": 2, "n_head": 2, "n_positions": 21}
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        tokens = {"vocab_size": tiny.VOCABULARY, "bos_token_id": None, "eos_token_id": tiny.EOS}
        settings = {"activation_function": "relu", "initializer_range": 0.05}
        model = GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, **tokens, **settings))
        optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
        check = encode([self.draw(rng, 3) for _ in range(200)])

        def logps(ids: torch.Tensor) -> torch.Tensor:
            return answer_logps(model(ids[:, :-1]).logits, ids)

        while logps(check).sum(1).exp().mean() < PRETRAINED_AT:
            for _ in range(10):
                lengths = rng.choices(DIGITS, PRETRAINING_WEIGHTS, k=96)
                optimizer.zero_grad()
                (-logps(encode([self.draw(rng, digits) for digits in lengths])).mean()).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
        tiny.tokenizer().save_pretrained(folder)
        model.save_pretrained(folder)


TASKS = {"sums": Task(True, (300, 40, 30, 30)), "differences": Task(False, (400, 80, 40, 40))}


def encode(rows: list[Row]) -> torch.Tensor:
    return torch.tensor([[TOKENS[c] for c in row["prompt"] + row["answer"]] for row in rows])


def answer_logps(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    logps = logits[:, -ANSWER_TOKENS:].log_softmax(-1)
    return logps.gather(2, ids[:, -ANSWER_TOKENS:, None])[..., 0]


class Examiner:
    """Exact pass rates, by transformers' own forward pass. Buckets come from the initial model."""

    def __init__(self, folder: Path, sets: dict[str, list[Row]]) -> None:
        self.model = GPT2LMHeadModel.from_pretrained(folder)
        self.ids = {name: encode(rows) for name, rows in sets.items()}
        self.buckets = {}
        for name, ids in self.ids.items():
            places = np.digitize(self.rates(ids), list(BUCKETS.values()))
            self.buckets[name] = {bucket: places == i for i, bucket in enumerate(BUCKETS)}

    @torch.inference_mode()
    def rates(self, ids: torch.Tensor) -> np.ndarray:
        logps = [answer_logps(self.model(part[:, :-1]).logits, part) for part in ids.split(64)]
        return torch.cat(logps).sum(1).exp().numpy()

    def __call__(self, trained: Any) -> dict[str, float]:
        self.model.load_state_dict(trained.state_dict())
        scores = {}
        for name, ids in self.ids.items():
            rates = self.rates(ids)
            for bucket, chosen in ({"all": rates >= 0} | self.buckets[name]).items():
                scores[f"{name} {bucket}"] = float(rates[chosen].mean())
        return scores
