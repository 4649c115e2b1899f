"""What to simulate: a run as it was, and ways to split GPUs."""

from dataclasses import replace

import numpy as np

from ngu.profile.times import Times
from ngu.run.stored import Stored
from ngu.simulate.cluster import Setup
from ngu.simulate.fit import fit_costs, learners
from ngu.simulate.workload import Observed

ENDLESS = 1_000_000  # prompts, for data that no run gets through
MOST_SPLITS = 7


def setup_of(run: Stored) -> Setup:
    times, firsts = Times(run), run.rounds["prompt"][run.rounds["round"] == 0]
    distinct = len(np.unique(firsts))
    return Setup(
        config=replace(run.config, steps=max(len(run.steps), 1), max_sampled_tokens=None),
        workers=max(round(sum(worker.service_s for worker in times.workers) / times.end_s), 1),
        learners=learners(times),
        costs=fit_costs(times),
        workload=Observed(run.rounds),
        prompts=distinct if distinct < len(firsts) else ENDLESS,
    )


def splits(setup: Setup, gpus: int) -> list[Setup]:
    """Every split of a few GPUs, and a spread of the splits of many."""
    shares = np.arange(1, MOST_SPLITS + 1) / (MOST_SPLITS + 1)
    counts = np.unique((gpus * shares ** (1 + (gpus > 16))).round().clip(1, gpus - 1)).astype(int)
    config = replace(setup.config, sampler="vllm")
    return [replace(setup, config=config, learners=n, workers=gpus - n) for n in counts.tolist()]
