"""Which runs the study makes. Rates and arms are chosen only on seeds that are not reported."""

from collections.abc import Callable, Iterable
from statistics import fmean

from bench.study.arms import MAIN, VARIANTS
from bench.study.ledger import Result, Trial, score
from bench.study.testbed import BUCKETS

Fetch = Callable[[list[Trial]], list[Result]]  # makes the runs that are not in the ledger
Cell = tuple[str, str, str]  # task, regime and arm

SEEDS = {"sums": range(8), "differences": range(5), "smollm2": range(3)}
TUNING_SEEDS = {"pool": (100, 101), "stream": (100,)}
RATES = (1e-4, 1.5e-4, 2.2e-4, 3.3e-4, 5e-4, 7.5e-4, 1.1e-3, 1.7e-3)
SMOLLM2_RATES = (2e-5, 4e-5)
SMOLLM2_FIXED, SMOLLM2_NGU = ("K=4", "K=8"), "p=0.5"
REGIMES, AUTO = ("pool", "stream"), "p=auto"

PARTS: dict[str, list[Cell]] = {
    "main": [("sums", regime, arm) for regime in REGIMES for arm in MAIN],
    "variants": [("sums", "pool", arm) for arm in VARIANTS],
    "auto": [("sums", regime, AUTO) for regime in REGIMES],
    "differences": [("differences", r, arm) for r in REGIMES for arm in ("K=4", "p=0.75", AUTO)],
    "smollm2": [("smollm2", "stream", arm) for arm in ("best K", SMOLLM2_NGU, AUTO)],
}


def reported(fetch: Fetch, task: str, regime: str, arm: str) -> list[Result]:
    if arm == "best K":
        arm = max(SMOLLM2_FIXED, key=lambda arm: tune(fetch, task, regime, arm)[0])
    # Nothing is tuned on the differences, nor for `auto` on SmolLM2.
    tuned_task = "sums" if task == "differences" else task
    tuned_arm = SMOLLM2_NGU if (task, arm) == ("smollm2", AUTO) else VARIANTS.get(arm, arm)
    trial = Trial(task, regime, arm, tune(fetch, tuned_task, regime, tuned_arm)[1], 0)
    return fetch([trial._replace(seed=seed) for seed in SEEDS[task]])


def tune(fetch: Fetch, task: str, regime: str, arm: str) -> tuple[float, float]:
    """The best merit and its learning rate. A tiny model's search widens until it has a peak."""

    def merits(rates: Iterable[float]) -> list[tuple[float, float]]:
        trials = [Trial(task, regime, arm, lr, 0) for lr in rates]
        seeds = TUNING_SEEDS[regime]
        results = fetch([trial._replace(seed=seed) for trial in trials for seed in seeds])
        return [(fmean(merit(r) for r in results if r["lr"] == t.lr), t.lr) for t in trials]

    if task == "smollm2":
        return max(merits(SMOLLM2_RATES))
    place = RATES.index(5e-4)
    while True:
        best_merit, best_rate = max(merits(RATES[max(place - 1, 0) : place + 2]))
        if best_rate == RATES[place]:
            return best_merit, best_rate
        place = RATES.index(best_rate)


def scored_set(regime: str) -> str:
    """A pool is scored on itself, as in the paper's GSM8k runs."""
    return "trained" if regime == "pool" else "unseen"


def merit(result: Result) -> float:
    if result["task"] == "smollm2":
        return fmean(score(result, f"{part} all") for part in ("trained", "unseen"))
    return fmean(score(result, f"{scored_set(result['regime'])} {name}") for name in BUCKETS)
