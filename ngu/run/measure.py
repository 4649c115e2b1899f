"""Draw and grade a fixed number of samples for each problem."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from statistics import fmean

from ngu.chain import EPS
from ngu.difficulty import Outcome
from ngu.problem import Problem
from ngu.rewards import Scores
from ngu.rollout import EVALUATION_ROUND, Round, Sample, Sampling, derive_seed
from ngu.run.rig import Rig


@dataclass
class _Attempt:
    problem: Problem
    rounds: int
    scores: dict[int, Future[Scores]] = field(default_factory=dict)  # by the round's number


def measure(rig: Rig, problems: Sequence[Problem], samples: int, purpose: str) -> list[Outcome]:
    """Each purpose has seeds of its own. A problem that could not be graded has no outcome."""
    config, starts = rig.config, range(0, samples, EVALUATION_ROUND)
    attempts: deque[_Attempt] = deque()  # begun and not yet counted, oldest first
    owners: dict[int, _Attempt] = {}  # by the round's chain, as a sampler may return a copy

    def rounds() -> Iterator[Round]:
        for place, problem in enumerate(problems):
            attempts.append(attempt := _Attempt(problem, len(starts)))
            for number, start in enumerate(starts):
                indices = range(start, min(start + EVALUATION_ROUND, samples))
                drawn = [Sample(derive_seed(config.seed, purpose, place, i)) for i in indices]
                prompt = [int(token) for token in problem.tokens]
                round_ = Round(place * len(starts) + number, number, prompt, drawn)
                owners[round_.chain] = attempt
                yield round_

    waiting, done, outcomes, waited_s = rounds(), 0, [], rig.waited_s
    sampling = Sampling(config.evaluation_temperature, config.eval_top_p)
    with rig.sampler.aside(sampling):
        while done < len(problems):
            rig.stop.check()
            for round_ in rig.sampler.turn(lambda: next(waiting, None)):
                attempt = owners.pop(round_.chain)
                attempt.scores[round_.number] = rig.score(attempt.problem, round_)
            while attempts and _is_ready(attempts[0], may_wait=not owners):
                attempt, done = attempts.popleft(), done + 1
                scores = [rig.wait_for(attempt.scores[n], n > 0) for n in range(attempt.rounds)]
                if outcome := _outcome(attempt.problem, scores):
                    outcomes.append(outcome)
            rig.display.evaluating(done, len(problems))
    rig.waited_s = waited_s  # the measure of training's waits
    return outcomes


def _is_ready(attempt: _Attempt, may_wait: bool) -> bool:
    futures = attempt.scores.values()
    return len(futures) == attempt.rounds and (may_wait or all(f.done() for f in futures))


def _outcome(problem: Problem, rounds: list[Scores]) -> Outcome | None:
    rewards = [reward for scores in rounds for reward in scores.rewards if reward is not None]
    if not rewards:
        return None
    passes = "".join("01"[reward >= 1 - EPS] for reward in rewards)
    vectors = [vector for scores in rounds for vector in scores.tests]
    is_regular = len(vectors) == len(rewards) and len(set(map(len, vectors))) == 1
    tests = [sum(column) for column in zip(*vectors, strict=True)] if is_regular else []
    return Outcome(problem.key, passes, fmean(rewards), tests, problem.label)
