"""What to simulate: a run as it was, and ways to split GPUs."""

import math
from dataclasses import replace

import numpy as np

from ngu.analysis.stored import Stored
from ngu.analysis.times import Times
from ngu.simulate.cluster import Prediction, Setup, simulate
from ngu.simulate.fit import fit_speeds, learners
from ngu.simulate.workload import Observed

ENDLESS = 1_000_000  # prompts, for data that no run gets through
STRIDES = 16  # many GPUs move in this share of them


def setup_of(run: Stored) -> Setup:
    times, firsts = Times(run), run.rounds["prompt"][run.rounds["round"] == 0]
    distinct = len(np.unique(firsts))
    return Setup(
        config=replace(run.config, steps=max(len(run.steps), 1), max_sampled_tokens=None),
        workers=max(round(sum(worker.service_s for worker in times.workers) / times.end_s), 1),
        learners=learners(times),
        speeds=fit_speeds(times),
        workload=Observed(run.rounds),
        prompts=distinct if distinct < len(firsts) else ENDLESS,
    )


def best_split(setup: Setup, gpus: int) -> list[tuple[Setup, Prediction]]:
    """The splits that it tried. Throughput rises with the learner's share and then falls."""
    config, tried = replace(setup.config, sampler="vllm"), dict[int, tuple[Setup, Prediction]]()

    def speed(learners: int) -> float:
        if learners not in tried:
            split = replace(setup, config=config, learners=learners, workers=gpus - learners)
            tried[learners] = split, simulate(split)
        return tried[learners][1].tokens_per_s

    # Start where the learner would just keep up with unhindered workers, and climb while it gains.
    half, plenty = gpus // 2, 10_000 * gpus
    speeds = replace(setup.speeds, step_s=0)
    unhindered = simulate(
        replace(setup, config=config, speeds=speeds, learners=plenty, workers=half)
    )
    need = plenty * unhindered.learner_busy
    best = min(max(math.ceil(gpus * need / (need + half)), 1), gpus - 1)
    speed(best)
    stride = max(gpus // STRIDES, 1)
    for step in (stride, -stride):
        while 0 < best + step < gpus and speed(best + step) > speed(best):
            best += step
    return [tried[learners] for learners in sorted(tried)]
