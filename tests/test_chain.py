"""The chain rule: its golden cases, its properties and its closed forms."""

import json
import math
import random
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ngu.chain import EPS, Chain, advantages, judge
from ngu.config import Config

CASES = json.loads((Path(__file__).parent / "cases/groups.json").read_text())
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
levels = st.sampled_from([-1, 0, 0, 0.1, 0.35, 0.8, 1])


def play(config, rounds):
    """The verdicts on (version, rewards) pairs until the chain ends. Every coin says go on."""
    chain, verdicts = Chain(), []
    for number, (version, rewards) in enumerate(rounds):
        samples = range(number * len(rewards), (number + 1) * len(rewards))
        verdicts.append(judge(config, chain, samples, rewards, version, coin=0))
        chain = verdicts[-1].chain
        if verdicts[-1].decision != "retry":
            break
    return verdicts


def values(group, cap=None):
    return advantages([member.reward for member in group.members], group.baseline, group.mode, cap)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_golden_case(case):
    age = -1 if case["T"] is None else case["T"]
    config = Config(retry_prob=0.5, max_age=age, advantage=case["mode"], accept=case["accept"])
    # Here a null is a grader's failure, which voids the whole round.
    rounds = [
        (r["version"], [None] * case["K"] if None in r["rewards"] else r["rewards"])
        for r in case["rounds"]
    ]
    verdicts, expected = play(config, rounds), case["expected"]
    decisions = [v.decision.replace("retry", "retry_or_give_up") for v in verdicts]
    assert decisions == expected["decisions"]
    if group := verdicts[-1].group:
        assert [member.sample for member in group.members] == expected["kept"]
        assert group.baseline == pytest.approx(expected["baseline"], abs=1e-9)
        assert values(group, case["cap"]) == pytest.approx(expected["advantages"], abs=1e-9)
    else:
        assert not expected["kept"]


@seeded
@given(
    st.lists(levels, min_size=2, max_size=20).filter(lambda rewards: len(set(rewards)) > 1),
    st.floats(-1, 1),
    st.none() | st.floats(0.1, 3),
)
def test_anchored_advantages_sum_to_zero_keep_order_and_obey_the_cap(rewards, baseline, cap):
    result = advantages(rewards, baseline, "anchored", cap)
    assert sum(result) == pytest.approx(0, abs=1e-9)
    assert max(map(abs, result)) <= (cap or math.inf) + 1e-12
    pairs = list(zip(rewards, result, strict=True))
    assert all((a > b) == (r > s) for r, a in pairs for s, b in pairs)


@seeded
@given(
    levels,
    st.lists(st.tuples(st.integers(0, 3), st.tuples(*[levels | st.none()] * 3)), max_size=8),
    st.integers(-1, 4),
    st.sampled_from(["anchored", "no_rescale"]),
)
def test_the_baseline_never_ages_and_the_group_does(tie, later, max_age, mode):
    rounds, version = [(0, (tie,) * 3)], 0
    for gap, rewards in later:
        rounds.append((version := version + gap, rewards))
    verdicts = play(Config(max_age=max_age, advantage=mode), rounds)
    given_ = [(v, [r for r in rewards if r is not None]) for v, rewards in rounds[: len(verdicts)]]
    counted = [(v, r) for v, rewards in given_ if len(rewards) > 1 for r in rewards]
    assert verdicts[-1].chain.count == len(counted)
    if group := verdicts[-1].group:
        oldest = -1 if max_age < 0 else counted[-1][0] - max_age
        kept = [(version, reward) for version, reward in counted if version >= oldest]
        assert [(m.version, m.reward) for m in group.members] == kept
        assert group.baseline == pytest.approx(fmean(reward for _, reward in counted))
        assert max(reward for _, reward in kept) > tie + EPS


@pytest.mark.parametrize(
    ("q", "k", "p", "most", "max_age"),
    [
        (0, 4, 0.95, None, -1),
        (0.01, 4, 0.95, None, -1),
        (0.25, 4, 0.95, None, -1),
        (0.9, 4, 0.95, None, -1),
        (0.01, 16, 0.75, None, -1),
        (0.9, 32, 0, None, -1),
        (0.05, 4, 1, 3, -1),
        (0.5, 2, 0.9, None, 0),  # all history ages out
    ],
)
def test_simulated_chains_match_the_closed_forms(q, k, p, most, max_age):
    config, rng, chains = (
        Config(retry_prob=p, max_rounds=most, max_age=max_age),
        random.Random(0),
        1500,
    )
    ends, lengths = Counter(), []
    for _ in range(chains):
        chain, decision = Chain(), "retry"
        while decision == "retry":
            rewards = [float(rng.random() < q) for _ in range(k)]
            verdict = judge(config, chain, range(k), rewards, chain.rounds, rng.random())
            chain, decision = verdict.chain, verdict.decision
        ends[verdict.reason] += 1
        lengths.append(chain.rounds)

    f, s = (1 - q) ** k, q**k
    rounds = (1 - (p * f) ** (most or math.inf)) / (1 - p * f)
    deviation = math.sqrt(p * f) / (1 - p * f)  # an upper bound where `most` cuts the tail
    assert fmean(lengths) == pytest.approx(rounds, abs=4 * deviation / math.sqrt(chains))
    group = (1 - f - s) * rounds if max_age == 0 else (1 - f) * rounds - s
    for reason, chance in {"solved": s, "contrast": group, "failed": 1 - (1 - f) * rounds}.items():
        error = math.sqrt(abs(chance * (1 - chance)) / chains)
        assert ends[reason] / chains == pytest.approx(chance, abs=4 * error + 1e-3), reason
