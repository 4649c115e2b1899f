"""A step with a reward function from a user's file, beside one with the built-in reward.

The two pay the same, so both runs draw the same samples and their steps can be compared in pairs.
"""

import tempfile
from itertools import pairwise

from bench import timing
from bench.workloads import WORKLOADS, rows_of
from ngu import Config
from ngu.train import train
from tests.scripted import lines

REWARD = """
from ngu.rewards import math_reward

def mine(prompts, completions, completion_ids, answer, **kwargs):
    return math_reward(completions=completions, answer=answer)
"""


def steps(reward: str) -> tuple[list[float], int]:
    """The seconds of each step but the first, and the tokens sampled."""
    with tempfile.TemporaryDirectory() as out:
        settings = {"steps": 6, "max_new_tokens": 24, "refill": False, "retry_prob": 0}
        config = Config(out=out, reward=(reward,), eval_every=0, prompts_per_batch=8, **settings)
        train(config, rows_of(WORKLOADS["sums"], None))
        logged = lines(out, "metrics")
    return [b["wall_s"] - a["wall_s"] for a, b in pairwise(logged)], logged[-1]["sampled_tokens"]


def main() -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".py", buffering=1) as file:
        file.write(REWARD)
        mine = f"{file.name}:mine"
        times, tokens = zip(*map(steps, ("math", mine, mine, "math")), strict=True)
    assert len(set(tokens)) == 1
    pairs = zip(times[1] + times[2], times[0] + times[3], strict=True)
    result = {"times_built_in": timing.spread([user / built_in for user, built_in in pairs])}
    print(result)
    timing.save(timing.RESULTS / "user_reward.json", "step", result)


if __name__ == "__main__":
    main()
