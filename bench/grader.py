"""The maths reward beside math-verify alone: agreement with labels, and speed on plain numbers.

    python -m bench.grader FOLDER

FOLDER holds JSON Lines files; docs/rewards.md names their sources. Writes results/grader.json.
"""

import argparse
import itertools
import json
import logging
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import math_verify

from bench import timing
from ngu.rewards import math_reward

GOLD_COLUMNS = {
    "math500": "answer",
    "deepscaler_math_train": "answer",
    "deepscaler_aime_1983_2023": "answer",
    "aime2025": "expected_answer",
}
Case = tuple[str, str, bool]  # completion, gold, whether it is right
Grade = Callable[[str, str], bool]


def ours(completion: str, gold: str) -> bool:
    return math_reward([completion], [gold]) == [1.0]


def theirs(completion: str, gold: str) -> bool:
    # math-verify reads LaTeX only between delimiters.
    gold = gold if "$" in gold.replace(r"\$", "") else f"${gold}$"
    return math_verify.verify(math_verify.parse(gold), math_verify.parse(completion))


GRADERS = {"ngu": ours, "math_verify": theirs}


def read_suites(folder: Path) -> dict[str, list[Case]]:
    def rows(name: str) -> list[dict[str, Any]]:
        with open(folder / f"{name}.jsonl", encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]

    def boxed(text: str) -> str:
        return rf"The final answer is $\boxed{{{text}}}$."

    hard = rows("hardverify_math")
    suites = {
        "gsm8k_solutions": [
            (model["solution"], row["ground_truth"].rpartition("A: ")[2], model["is_correct"])
            for row in rows("gsm8k_model_solutions")
            for model in row.values()
            if isinstance(model, dict)
        ],
        "hardverify_right": [(boxed(r["fn_output"]), r["ground_truth"], True) for r in hard],
        "hardverify_wrong": [(boxed(r["tn_output"]), r["ground_truth"], False) for r in hard],
    }
    for name, column in GOLD_COLUMNS.items():
        golds = [str(row[column]) for row in rows(name) if row[column] not in (None, "")]
        suites[f"{name}_boxed"] = [(boxed(gold), gold, True) for gold in golds]
    # A grader that accepted everything would pass the suites of boxed golds.
    golds = sorted({gold for _, gold, _ in suites["math500_boxed"]})
    suites["math500_next_gold"] = [(boxed(a), b, False) for a, b in itertools.pairwise(golds)]
    return suites


def microseconds(grade: Grade, cases: list[Case]) -> float:
    """Processor time for each case, which other work on the machine disturbs least."""
    started = time.process_time()
    for completion, gold, _ in cases:
        grade(completion, gold)
    return (time.process_time() - started) / len(cases) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    suites = read_suites(parser.parse_args().folder)
    logging.getLogger("math_verify").setLevel(logging.ERROR)

    agreement = {}
    print(f"{'agreement':34}{'cases':>7}{'ngu':>7}{'math-verify':>13}")
    for suite, cases in suites.items():
        row = agreement[suite] = {"cases": len(cases)} | {
            name: sum(grade(text, gold) == right for text, gold, right in cases)
            for name, grade in GRADERS.items()
        }
        print(f"{suite:34}{row['cases']:7}{row['ngu']:7}{row['math_verify']:13}")

    timed = suites["gsm8k_solutions"][:1000]
    runs = {name: [microseconds(grade, timed) for _ in range(5)] for name, grade in GRADERS.items()}
    median = {name: round(statistics.median(times), 1) for name, times in runs.items()}
    speedup = round(median["math_verify"] / median["ngu"], 1)
    print(f"microseconds for a GSM8K solution: {median}, {speedup}x")

    result = {
        "versions": {name: version(name) for name in ("math-verify", "sympy")},
        "agreement": agreement,
        "microseconds_per_solution": median,
        "microseconds_range": {n: [round(min(t), 1), round(max(t), 1)] for n, t in runs.items()},
        "speedup": speedup,
    }
    timing.save(timing.RESULTS / "grader.json", "math_reward", result)


if __name__ == "__main__":
    main()
