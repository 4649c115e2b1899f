"""Compare sampling rules over many seeds, through the real trainer.

    python -m bench.study [PART ...] [--out FOLDER] [--jobs N]

The parts are main, variants, auto, differences and smollm2.
It makes only the runs that FOLDER/runs.jsonl lacks, so it can be stopped and started again.
"""

import argparse
import multiprocessing
import os
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

from bench import timing
from bench.study import plan, summary, testbed
from bench.study.ledger import Ledger, Result, Trial
from bench.study.trial import perform, prepare


class Runner:
    """Each run has a core to itself, and is made once however many comparisons ask for it."""

    def __init__(self, ledger: Ledger, models: Path, pool: ProcessPoolExecutor) -> None:
        self.ledger, self.models, self.pool = ledger, models, pool
        self.commit = timing.provenance()["commit"]
        self.begun: dict[Trial, Future[Result]] = {}
        self.lock = threading.Lock()

    def fetch(self, trials: list[Trial]) -> list[Result]:
        with self.lock:
            for trial in trials:
                if trial not in self.ledger.results and trial not in self.begun:
                    self.begun[trial] = self.pool.submit(perform, trial, self.models)
                    self.begun[trial].add_done_callback(self.keep)
        return [self.ledger.results.get(t) or self.begun[t].result() for t in trials]

    def keep(self, future: Future[Result]) -> None:
        if not future.cancelled() and not future.exception():
            self.ledger.add(result := future.result() | {"commit": self.commit})
            print(*(result[name] for name in Trial._fields), f"{result['s']} s", flush=True)


def finished(ledger: Ledger) -> summary.Study:
    """Every arm that has all its runs, whichever parts were asked for this time."""

    def look_up(trials: list[Trial]) -> list[Result]:
        return [ledger.results[trial] for trial in trials]

    study: summary.Study = {}
    for task, regime, arm in chain.from_iterable(plan.PARTS.values()):
        with suppress(KeyError):
            results = plan.reported(look_up, task, regime, arm)
            study.setdefault((task, regime), {})[arm] = results
    return study


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(plan.PARTS), choices=plan.PARTS)
    parser.add_argument("--out", type=Path, default=timing.RESULTS / "study")
    parser.add_argument("--models", type=Path, default=Path("runs/study-models"))
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    cells = [cell for part in args.parts for cell in plan.PARTS[part]]

    args.out.mkdir(parents=True, exist_ok=True)
    ledger, spawn = Ledger(args.out / "runs.jsonl"), multiprocessing.get_context("spawn")
    os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    pool = ProcessPoolExecutor(args.jobs, spawn)
    try:
        tasks = testbed.TASKS if any(task in testbed.TASKS for task, _, _ in cells) else {}
        list(pool.map(prepare, tasks, [args.models] * len(tasks)))
        fetch = Runner(ledger, args.models, pool).fetch
        threads = ThreadPoolExecutor(args.jobs + 1)
        list(threads.map(lambda cell: plan.reported(fetch, *cell), cells))
    finally:
        pool.shutdown(cancel_futures=True)
    summary.write(study := finished(ledger), args.out)
    print(*summary.contrasts(study), sep="\n")


if __name__ == "__main__":
    main()
