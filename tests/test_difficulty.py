import json
from collections import Counter
from itertools import combinations

import pytest

from ngu import NguError
from ngu.difficulty import Difficulty, Outcome
from ngu.evaluate.summary import pass_at, summarise


def outcomes(counts, samples=32, label=None, tests=()):
    return [
        Outcome(f"{label}{i}", "1" * c + "0" * (samples - c), c / samples, list(tests), label)
        for i, c in enumerate(counts)
    ]


@pytest.mark.parametrize("passed", range(7))
def test_pass_at_k_is_the_mean_over_all_subsets(passed):
    for k in range(1, 7):
        subsets = list(combinations([1] * passed + [0] * (6 - passed), k))
        assert pass_at(k, 6, passed) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_a_problem_with_too_few_graded_samples_is_left_out_of_that_k_only():
    result = summarise([*outcomes([1], 4), *outcomes([0], 2)], 4, None)
    assert [result[f"pass@{k}"] for k in (1, 2, 4)] == [0.125, 0.25, 1]


def test_quartiles_never_split_equal_rates():
    even = Difficulty.of("m", "quartiles", outcomes(range(8))).buckets
    assert list(even.values()) == [
        *["hardest"] * 2,
        *["harder"] * 2,
        *["easier"] * 2,
        *["easiest"] * 2,
    ]
    tied = Difficulty.of("m", "quartiles", outcomes([0, 0, 0, 0, 0, 1, 2, 3])).buckets
    assert Counter(tied.values()) == {"hardest": 5, "easier": 1, "easiest": 2}
    easy = Difficulty.of("m", "quartiles", outcomes([0] * 2 + [32] * 8)).buckets
    assert Counter(easy.values()) == {"hardest": 2, "easiest": 8}


def test_nearest_picks_32_for_each_rate_without_overlap():
    difficulty = Difficulty.of("m", "nearest", outcomes(range(1025), 1024))
    for name, rate in {"extra hard": 0.015, "hard": 0.05, "medium": 0.1, "easy": 0.25}.items():
        rates = [difficulty.outcomes[k].rate for k, b in difficulty.buckets.items() if b == name]
        assert len(rates) == 32 and sum(rates) / 32 == pytest.approx(rate, abs=0.001)


def test_halves_are_cut_within_each_set():
    both = outcomes([0, 1, 2, 3], label="a") + outcomes([0, 20, 30], label="b")
    assert Difficulty.of("m", "halves", both).buckets == {
        "a0": "hard",
        "a1": "medium",
        "a2": "easy",
        "a3": "easy",
        "b0": "hard",
        "b1": "medium",
        "b2": "easy",
    }


def test_the_curriculums_thresholds():
    difficulty = Difficulty.of("m", "quartiles", outcomes([0, 1, 2, 3, 4, 7, 8, 32]))
    sizes = list(map(difficulty.curriculum_samples, difficulty.outcomes))
    assert sizes == [32, 32, 16, 16, 8, 8, 4, 4]


def test_tests_are_bucketed_by_the_saved_counts_and_scored_on_the_new():
    difficulty = Difficulty.of("m", "quartiles", outcomes([0], 8, tests=[0, 0, 3, 8]))
    tests = summarise(outcomes([0], 4, tests=[1, 0, 2, 3]), 4, difficulty)["tests"]
    assert {name: tuple(part.values()) for name, part in tests.items()} == {
        "all": (4, 0.375),
        "hard": (2, 0.125),
        "medium": (1, 0.5),
        "easy": (1, 0.75),
    }


def test_a_file_of_format_1_opens_and_others_are_refused(tmp_path):
    outcome = {"key": "k", "passes": "10", "reward": 0.5, "tests": [2], "label": None}
    saved = {"format": 1, "measured_with": "m", "rule": "halves", "outcomes": [outcome]}
    saved |= {"buckets": {"k": "easy"}, "quartiles": {"k": "hardest"}}
    (path := tmp_path / "d.json").write_text(json.dumps(saved))
    assert json.loads(Difficulty.read(path).to_json()) == saved
    for text, message in [('{"format": 2}', "newer"), ("[]", "not a diff"), ("{", "not a diff")]:
        path.write_text(text)
        with pytest.raises(NguError, match=message):
            Difficulty.read(path)
