"""Time and memory of `load_data` up to a million rows: `python -m bench.data`.

Each size loads in a fresh process. Memory is the peak over that of the loaded tokenizer.
"""

import argparse
import csv
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from bench import timing
from ngu.config import Config
from ngu.data import load_data

STORY = "A shop sells pens, books and maps to the pupils of a school on each day of the week. " * 2
CASES = {"questions.jsonl": False, "questions.csv": False, "verl.parquet": True}


def rows(count: int, *, chat: bool) -> Iterator[dict[str, Any]]:
    """Questions about as long as GSM8K's."""
    for i in range(count):
        question, gold = f"{STORY}It sold {i} pens and then 7 more. How many in all?", i + 7
        if chat:
            yield {
                "prompt": [{"role": "user", "content": question}],
                "reward_model": {"style": "rule", "ground_truth": str(gold)},
                "data_source": "shop",
                "extra_info": {"index": i},
            }
        else:
            yield {"question": question, "answer": f"It sold {i} + 7 = {gold} pens.\n#### {gold}"}


def write(path: Path, count: int) -> None:
    data = rows(count, chat=CASES[path.name])
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(data)), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in data)
        else:
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(data)


def measure(path: Path, count: int, tokenizer: Any) -> dict[str, Any]:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    start, cpu = time.perf_counter(), time.process_time()
    data = load_data(Config(data=str(path)), tokenizer, 8192)
    wall_s, cpu_s = time.perf_counter() - start, time.process_time() - cpu
    peak_mb = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    last = data.train[-1]
    assert len(data.train) + len(data.eval) == count and last.answer == str(last.row + 7)
    return {"file": path.name, "rows": count, "wall_s": wall_s, "cpu_s": cpu_s, "peak_mb": peak_mb}


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--files", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--out", type=Path, help="save the results as JSON")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(Config.model)
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, context.Pool(1, maxtasksperchild=1) as pool:
        for name in args.files:
            for count in args.rows:
                pool.apply(write, (Path(folder, name), count))
                result = pool.apply(measure, (Path(folder, name), count, tokenizer))
                line = "{file:16}{rows:>10,} rows{wall_s:7.1f} s{cpu_s:7.1f} s CPU{peak_mb:6.0f} MB"
                print(line.format(**result), flush=True)
                if args.out:
                    timing.save(args.out, f"{name}, {count} rows", result)


if __name__ == "__main__":
    main()
