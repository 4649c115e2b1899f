"""Teach a tiny random model a generated task through the real loop, on the default device.

The prompt is six digits, and the answer is the last of them. Exits non-zero unless it learns.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from bench import timing
from ngu import Config
from ngu.train import train
from tests import tiny
from tests.scripted import lines


def starts_with_answer(completions: list[str], answer: list[str]) -> list[float]:
    return [float(text.startswith(gold)) for text, gold in zip(completions, answer, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True)
    args = parser.parse_args()
    digits = [f"{number:06}" for number in random.Random(0).sample(range(10**6), 2000)]
    rows = [{"prompt": text, "answer": text[-1]} for text in digits]
    with tempfile.TemporaryDirectory() as folder:
        model, out = tiny.save(Path(folder, "model"), initializer_range=0.02), Path(folder, "run")
        config = Config(model=model, out=str(out), steps=100, lr=3e-3, max_new_tokens=4)
        train(config, rows, starts_with_answer)
        before, after = (line["pass@1"] for line in lines(out, "eval"))
        steps = lines(out, "metrics")
    result = {"pass@1_before": before, "pass@1_after": after, "wall_s": steps[-1]["wall_s"]}
    timing.save(args.results, "learn", result | {"retried": sum(s["retried"] for s in steps)})
    if not before < 0.2 < 0.5 < after:
        sys.exit(f"it did not learn: {result}")


if __name__ == "__main__":
    main()
