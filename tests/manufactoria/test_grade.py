import csv
import json

import pytest

from ngu import NguError
from ngu.manufactoria.grade import all_pass, per_test
from tests.manufactoria.test_machine import ROTATE

FRONT = """START start:
    NEXT first
PULLER_YG first:
    [G] second
PULLER_RB second:
    [B] end
END end"""
TAPES = ("GB", "RGGBY", "YGB", "", "G", "BG", "GRB", "GYB")
TESTS = [{"input": tape, "expected_accepted": "GB" in tape} for tape in TAPES]


def test_the_two_rewards_and_the_vector():
    chat = [{"role": "assistant", "content": FRONT}]
    vector = [True, False, False, *[True] * 5]
    expected = {"score": 0.75, "tests": vector, "reject_all": 0.625}
    assert per_test([FRONT, chat], [TESTS] * 2) == [expected] * 2
    assert all_pass([FRONT], [TESTS]) == [{"score": 0, "tests": vector}]


@pytest.mark.parametrize(
    ("response", "score"),
    [
        (f"Try\n```\nwrong\n```\nor\n```manufactoria\n{FRONT}\n```\nand ```unclosed", 0.75),
        (f"```\n{FRONT}\n```", 0.75),
        (f"```python\n{FRONT}\n```", 0),
        (f"```manufactoria\n{FRONT}", 0),
        (f"```manufactoria\n{FRONT}\n```\n```\n```", 0),
        ("#" * 1_000_000 + "\n" + FRONT, 0.75),
    ],
    ids=range(6),
)
def test_the_last_complete_block_is_graded_and_a_parse_error_fails_all(response, score):
    assert per_test([response], [TESTS])[0]["score"] == score


@pytest.mark.parametrize(
    ("tape", "output", "passes"),
    [
        *(("RBY", "BYR", True), ("RBY", "BY", False), ("", "", True), ("R", "", False)),
        *(("RBY", "B.*", True), ("RBY", "B.", False), ("R" * 900, "(R|RR)*(R|RR)*(R|RR)*B", False)),
    ],
    ids=range(7),
)
def test_outputs_match_as_text_or_as_a_whole_pattern(tape, output, passes):
    test = {"input": tape, "check_output": True, "expected_output": output}
    tests = [test | {"expected_accepted": expected} for expected in (True, False)]
    assert per_test([ROTATE], [tests])[0]["tests"] == [passes, not passes]


@pytest.mark.parametrize(
    "spelt", [json.dumps(TESTS), repr(TESTS), [json.dumps(TESTS)]], ids=range(3)
)
def test_tests_may_be_spelt_as_text(spelt):
    assert per_test([FRONT], [spelt])[0]["score"] == 0.75


@pytest.mark.parametrize(
    "tests",
    [
        [],
        "none",
        [3],
        [{"input": "RXB", "expected_accepted": True}],
        [{"input": "R", "expected_accepted": "false"}],
        [{"input": "R", "expected_accepted": True, "check_output": True}],
        [{"input": "R", "expected_accepted": True, "check_output": True, "expected_output": "("}],
    ],
)
def test_a_row_with_bad_tests_is_refused_before_training(lab, tests):
    rows = [{"prompt": "a", "ground_truth": TESTS}, {"prompt": "b", "ground_truth": tests}]
    with pytest.raises(NguError, match=r"row 1 .* cannot be graded"):
        lab.train(rows, reward="manufactoria", dry_run=True)


def test_a_users_csv_of_tests_loads(lab, capsys):
    with (path := lab.root / "own.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("prompt", "Ground Truth"), ("a", json.dumps(TESTS))])
    lab.train(data=path, reward="manufactoria-all-pass", dry_run=True)
    assert "1 prompts to train on" in capsys.readouterr().out


def test_tests_are_not_given_to_the_maths_reward(lab):
    with pytest.raises(NguError, match="Set --reward"):
        lab.train(data="manufactoria", reward="math", dry_run=True)
