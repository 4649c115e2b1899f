import os
import subprocess
import sys

import pytest

from ngu.rewards.fingerprint import of_object

NOTEBOOK = """
import dataclasses, functools, logging, re
from random import random
log = logging.getLogger("mine")
WORDS = {"alpha", "beta", "gamma", "delta"}
PATTERN = re.compile("a+")

def helper(text, depth=2):
    log.debug(text, random())
    return helper(text, depth - 1) if depth else text in WORDS or PATTERN.match(text)

@dataclasses.dataclass
class Reward:
    pay: float

    def __call__(self, completions, bonus):
        return [self.pay + bonus if helper(text) else 0 for text in completions]

def capped(inner, cap):
    return lambda completions: [min(cap, value) for value in inner(completions)]

reward = capped(functools.partial(Reward(0.5), bonus=0.25), 0.9)
"""


def describe(cell):
    namespace = {"__name__": "__main__"}
    exec(cell, namespace)
    return of_object(namespace["reward"])[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("delta", "omega"),
        ("a+", "b+"),
        ("depth=2", "depth=3"),
        ("pay + bonus", "pay - bonus"),
        ("0.5", "0.6"),
        ("0.25", "0.3"),
        ("0.9", "0.8"),
        ("min(", "max("),
    ],
)
def test_whatever_a_function_refers_to_counts(old, new):
    assert describe(NOTEBOOK.replace(old, new)) != describe(NOTEBOOK)


def test_it_is_the_same_in_another_process_and_file(tmp_path):
    script = tmp_path / "script.py"
    show = "from ngu.rewards.fingerprint import of_object; print(of_object(reward)[0])"
    script.write_text(f"# moved down\n{NOTEBOOK}\n{show}")
    for seed in "12":
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": seed}
        shown = subprocess.check_output([sys.executable, script], text=True, env=env)
        assert shown.strip() == describe(NOTEBOOK)
