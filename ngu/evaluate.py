"""Evaluation: a fixed number of samples for each problem, from one version, with no retries."""

from collections import defaultdict
from concurrent.futures import Future
from statistics import fmean
from typing import Any

from ngu.chain import EPS
from ngu.rewards import Scores
from ngu.rollout import Round, Sample, derive_seed
from ngu.run.run import Run


def evaluate(run: Run) -> dict[str, Any]:
    """Needs the sampler to itself."""
    config, problems = run.config, list(run.data.eval)
    # Every evaluation of a run uses the same seeds, so that less of a change is noise.
    rounds = (
        Round(
            place,
            0,
            [int(token) for token in problem.tokens],
            [
                Sample(derive_seed(config.seed, "eval", place, i))
                for i in range(config.eval_samples)
            ],
        )
        for place, problem in enumerate(problems)
    )
    futures: dict[int, Future[Scores]] = {}
    while len(futures) < len(problems):
        run.stop.check()
        for round_ in run.sampler.turn(lambda: next(rounds, None)):
            futures[round_.chain] = run.score(problems[round_.chain], round_)
        run.record.display.evaluating(len(futures), len(problems))

    graded: list[list[float]] = []
    buckets: dict[str, list[list[float]]] = defaultdict(list)
    for place, problem in enumerate(problems):
        scores = run.wait_for(futures[place])
        rewards = [reward for reward in scores.rewards if reward is not None]
        if rewards and scores.error is None:
            graded.append(rewards)
            if problem.bucket is not None:
                buckets[problem.bucket].append(rewards)
    return _summary(graded) | {
        "samples": config.eval_samples,
        "ungraded": len(problems) - len(graded),
        "overlap": run.data.overlap,
        "buckets": {name: _summary(rewards) for name, rewards in sorted(buckets.items())},
    }


def _summary(problems: list[list[float]]) -> dict[str, Any]:
    if not problems:
        return {"problems": 0, "pass@1": None, "reward": None}
    return {
        "problems": len(problems),
        "pass@1": fmean(fmean(reward >= 1 - EPS for reward in rewards) for rewards in problems),
        "reward": fmean(fmean(rewards) for rewards in problems),
    }
