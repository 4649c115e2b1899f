import asyncio
import functools
import math
import os
import re
import sys
import threading
from dataclasses import replace

import pytest

from ngu.config import Config
from ngu.errors import NguError
from ngu.problem import Problem
from ngu.rewards import Scorer, math_reward

TEXT = Problem(0, "What is 2 + 2?", [1], "4", {"level": 3})
CHAT = replace(TEXT, prompt=[{"role": "user", "content": "What is 2 + 2?"}])


def start(functions=None, **settings):
    return Scorer(Config(reward_workers=1, **settings), functions)


def score(scorer, texts, problem=TEXT, step=0):
    return scorer.submit(
        problem, list(texts).copy, [[7] * len(text) for text in texts], step
    ).result(60)


@pytest.fixture(scope="module")
def returning():
    """Scores a round with a function that returns the given expression."""

    def echo(completions):
        import numpy

        return eval(completions[0], {"numpy": numpy, "math": math})

    with start(echo) as scorer:
        yield lambda expression, count=4: score(scorer, [expression] * count)


def test_the_default_is_the_maths_reward_on_the_clean_gold():
    with start() as scorer:
        scores = score(scorer, ["2 + 2 = 4", "5"], replace(TEXT, columns={"answer": "5"}))
        assert scorer.needs_answer
    assert (scores.rewards, scores.error, scores.metrics) == ([1, 0], None, {"rewards/math": 0.5})


@pytest.mark.parametrize("missing", ["None", "math.nan"])
def test_pitfall_20_none_and_nan_are_left_out(returning, missing):
    scores = returning(f"[1, {missing}, 0, 0]")
    assert scores.rewards == [1, None, 0, 0]
    assert scores.metrics == {"rewards/echo": pytest.approx(1 / 3)}


def test_pitfall_21_a_list_of_the_wrong_length_names_the_function_and_both_counts(returning):
    with pytest.raises(NguError, match="echo returned 1 scores for 8 completions"):
        returning("[1.0]", 8)


def test_pitfall_22_math_verify_can_use_its_signals():
    def verified(completions, answer):
        from math_verify import parse, verify

        return [verify(parse(f"${a}$"), parse(c)) for c, a in zip(completions, answer, strict=True)]

    with start(verified) as scorer:
        third = replace(TEXT, answer=r"\frac{1}{3}")
        assert score(scorer, [r"\boxed{\frac{1}{3}}", r"\boxed{3}"], third).rewards == [1, 0]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("1.0", "must return a list"),
        ("None", "must return a list"),
        ("['1'] * 4", "finite number"),
        ("[-math.inf] * 4", "finite number"),
        ("[[1]] * 4", "finite number"),
        ("[{'acc': 1}] * 4", "'score'"),
        ("[1.5] * 4", "scored 1.5.*--max-reward"),
    ],
)
def test_results_that_cannot_be_trained_on_stop_the_run(returning, expression, message):
    with pytest.raises(NguError, match=message):
        returning(expression)


@pytest.mark.parametrize("kind", ["tuple", "numpy.array", "numpy.bool_", "numpy.float32", "iter"])
def test_any_sequence_of_numbers_will_do(returning, kind):
    assert returning(f"{kind}([1, 0, 0, 1])").rewards == [1, 0, 0, 1]


def test_an_exception_voids_the_round_and_says_where(returning):
    scores = returning("1 / 0")
    assert scores.rewards == [None] * 4
    assert re.search(r"echo raised ZeroDivisionError.*line 1", scores.error)


def test_a_passing_fault_is_retried():
    faults = [OSError(), OSError()]

    def flaky(completions):
        if faults:
            raise faults.pop()
        return [1]

    with start(flaky) as scorer:
        assert score(scorer, ["a"]).rewards == [1]


@pytest.mark.parametrize(("max_reward", "full"), [(None, 2.5), (5, 5)])
def test_the_total_is_weighted_and_divided_by_full_marks(max_reward, full):
    functions = [lambda completions: [1, -1, None, None], lambda completions: [1, 1, 1, None]]
    with start(functions, reward_weights=(2, 0.5), max_reward=max_reward) as scorer:
        scores = score(scorer, ["a"] * 4)
    assert scores.rewards == [2.5 / full, -1.5 / full, 0.5 / full, None]
    assert scores.metrics == {"rewards/<lambda>_1": 0, "rewards/<lambda>_2": 1}


def test_trl_functions_get_trls_arguments():
    def spy(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **columns):
        chat = not isinstance(prompts[0], str)
        assert completions[1] == ([{"role": "assistant", "content": "bc"}] if chat else "bc")
        assert completion_ids == [[7], [7, 7]]
        assert columns == {"answer": [4] * 2, "solution": ["4"] * 2, "ground_truth": ["4"] * 2}
        log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
        log_extra("column", [1, 2])
        return [chat] * len(prompts)

    with start(spy, steps=10) as scorer:
        assert not scorer.needs_answer
        for problem, chat in ((TEXT, 0), (CHAT, 1)):
            scores = score(scorer, ["a", "bc"], replace(problem, columns={"answer": 4}), step=5)
            assert (scores.error, scores.metrics) == (None, {"rewards/spy": chat, "progress": 0.5})


def test_trls_own_rewards_work_unchanged():
    pytest.importorskip("trl")
    from trl.rewards import accuracy_reward, get_soft_overlong_punishment

    functions = [accuracy_reward, get_soft_overlong_punishment(12, 2)]
    with start(functions, max_reward=1) as scorer:
        scorer.check(["level"])
        texts = [r"\boxed{4}", r"\boxed{5}", r"It is \boxed{4}"]
        assert score(scorer, texts, CHAT).rewards == [1, 0, 0]


def test_verl_functions_single_batch_and_async():
    def single(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, extra_info["index"]) == ("sums", 9)
        right = solution_str == ground_truth["target"]
        return {"score": 1 if right else -1, "acc": right, "pred": solution_str}

    async def waiting(solution_str, **rest):
        return single(solution_str=solution_str, **rest)["score"]

    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        return list(map(single, data_sources, solution_strs, ground_truths, extra_infos))

    columns = {"data_source": "sums", "extra_info": {"index": 9}}
    columns["reward_model"] = {"ground_truth": {"target": "4"}}
    with start([single, waiting, batch]) as scorer:
        assert scorer.needs_answer
        scores = score(scorer, ["4", "5"], replace(CHAT, columns=columns))
    assert scores.rewards == [1, -1]
    assert scores.metrics["rewards/single/acc"] == 0.5
    assert "rewards/single/pred" not in scores.metrics


def test_async_calls_overlap_within_and_across_rounds():
    running = []

    async def judge(solution_str):
        running.append(solution_str)
        await asyncio.sleep(0.2)
        seen = len(running)
        running.pop()
        return {"score": 0, "together": seen}

    with start(judge) as scorer:
        futures = [scorer.submit(TEXT, ["a", "b"].copy, [[1], [1]], 0) for _ in range(12)]
        together = [future.result(60).metrics["rewards/judge/together"] for future in futures]
    assert min(together) > 1 and max(together) > 4


def test_partials_objects_and_cached_helpers():
    @functools.cache
    def length(text):
        return len(text)

    class Longer:
        def __init__(self, limit):
            self.limit = limit

        def __call__(self, completions):
            return [length(text) > self.limit for text in completions]

    def at_level(level, wanted):
        return [value == wanted for value in level]

    with start([Longer(1), functools.partial(at_level, wanted=3), math_reward]) as scorer:
        scorer.check(["level"])
        with pytest.raises(NguError, match=r"at_level requires level.*\(topic\)"):
            scorer.check(["topic"])
        metrics = score(scorer, ["4", "55", "66", "77"]).metrics
    assert metrics == {"rewards/Longer": 0.75, "rewards/at_level": 1, "rewards/math": 0.25}


def test_a_function_that_requires_the_gold_is_refused_without_one():
    with start(lambda completions, solution: []) as scorer:
        scorer.check([])
        with pytest.raises(NguError, match="requires solution"):
            scorer.check([], has_answer=False)


def test_workers_stay_light():
    def heavy(completions):
        return [any(name in sys.modules for name in ("torch", "pytest", "sympy"))]

    with start(heavy) as scorer:
        assert score(scorer, ["a"]).rewards == [0]


def test_a_file_imports_its_neighbours_and_later_edits_do_not_reach_the_run(tmp_path):
    (tmp_path / "neighbour.py").write_text("PAY = 0.5")
    file = tmp_path / "random.py"
    file.write_text(
        "import os, pathlib\nfrom neighbour import PAY\n"
        "def compute_score(solution_str):\n"
        "    if (flag := pathlib.Path(solution_str)).exists():\n"
        "        flag.unlink()\n"
        "        os._exit(1)\n"
        "    return PAY\n"
    )
    with start(reward=str(file)) as scorer:
        file.write_text("half an edit")
        (tmp_path / "die").touch()
        assert score(scorer, [str(tmp_path / "die")]).rewards == [0.5]


@pytest.mark.parametrize(
    ("spec", "text", "message"),
    [
        ("maths", "", "takes math, .*FILE.py:FUNCTION"),
        ("absent.py:f", "", "cannot read the reward file absent.py"),
        ("absent:f", "", "No module named 'absent'"),
        ("mine.py:f", "def g(): pass", "no function f. It has: g"),
        ("mine:f", "f = 3", "not a function"),
        ("mine.py:f", "def f(:", r"SyntaxError.*line 1"),
        ("mine.py:f", "\nimport absent", r"absent.*mine.py, line 2"),
        ("mine.py:f", "def f(completions, /): pass", "by keyword"),
        ("mine.py:f", "import os; os._exit(3)", "died while loading.*exit code 3"),
    ],
)
def test_bad_specs_are_refused_at_once(tmp_path, monkeypatch, spec, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(NguError, match=message):
        start(reward=spec)


def test_a_slow_import_is_named_once_and_waited_for(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ngu.rewards.pool._SLOW_LOAD_S", 0.1)
    (tmp_path / "mine.py").write_text("import time\ntime.sleep(0.5)\ndef f(completions): pass")
    start(reward="mine.py:f").close()
    [message] = caplog.messages
    assert "Still loading" in message and "mine.py" in message


def test_bad_objects_and_weights_are_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(NguError, match="cannot be sent to a worker"):
        start(lambda completions: [lock.locked()])
    with pytest.raises(NguError, match="must be a function"):
        start([3])
    with pytest.raises(NguError, match=r"--reward-weights.*2 for 1"):
        start(reward_weights=(1, 2))


def test_the_fingerprint_follows_code_and_settings_but_not_the_folder(tmp_path):
    def fingerprint(folder, comment="", pay=1, helper=1, **settings):
        os.mkdir(tmp_path / folder)
        (tmp_path / folder / "helper.py").write_text(f"PAY = {helper}")
        file = tmp_path / folder / "mine.py"
        file.write_text(f"{comment}\nimport helper\ndef f(completions): return [{pay}]")
        with start(reward=f"{file}:f", **settings) as scorer:
            return scorer.fingerprint

    original = fingerprint("a")
    assert fingerprint("moved", comment="# a note") == original
    changed = [fingerprint("b", pay=0), fingerprint("c", helper=0), fingerprint("d", max_reward=2)]
    changed.append(fingerprint("e", reward_weights=0.5, max_reward=1))
    assert len({original, *changed}) == 5
