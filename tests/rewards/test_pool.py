import asyncio
import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ngu.config import Config
from ngu.errors import NguError
from ngu.problem import Problem
from ngu.rewards import Scorer
from tests.processes import eventually, is_gone, started_here

PROBLEM = Problem(0, "What is 2 + 2?", [1], "4", {})


def submit(scorer, *texts):
    return scorer.submit(PROBLEM, list(texts).copy, [[1]] * len(texts), 0)


def obey(solution_str):
    if solution_str == "hang":
        sum(range(10**15))  # C code that holds the GIL and sees no signal
    if solution_str == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(float(solution_str))
    return {"score": 1, "pid": os.getpid()}


async def obey_later(solution_str):
    await asyncio.sleep(1000 if solution_str == "wait" else 0)
    return obey(solution_str)


def test_pitfall_23_stuck_answers_time_out_and_the_queue_behind_them_does_not():
    with Scorer(Config(reward_workers=1, reward_timeout_s=0.7)) as scorer:

        def ask(*texts):  # the gold is a formula, so that each answer goes to sympy
            return scorer.submit(Problem(0, "", [], "2^2", {}), list(texts).copy, [[1], [1]], 0)

        stuck = [ask(r"\boxed{9^{9^{9^9}}}", "4") for _ in range(2)]
        right = [ask(r"\boxed{4}", r"\boxed{\sqrt{16}}") for _ in range(250)]
        for future in stuck:
            scores = future.result(60)
            assert (scores.rewards, scores.timeouts, scores.error) == ([0, 1], 1, None)
        assert all(future.result(60).rewards == [1, 1] for future in right)


@pytest.mark.parametrize(
    ("function", "fault", "message"),
    [
        (obey, "hang", "obey timed out after 0.3 s"),
        (obey, "die", "obey killed its worker (signal 9"),
        (obey_later, "wait", "timed out after 0.3 s"),
        (obey_later, "hang", "obey_later timed out after 0.3 s"),
    ],
)
def test_a_fault_voids_its_own_round_and_no_other(function, fault, message):
    with Scorer(Config(reward_workers=1, reward_timeout_s=0.3), function) as scorer:
        futures = [submit(scorer, fault if place == 20 else "0") for place in range(24)]
        scores = [future.result(60) for future in futures]
    assert message in scores.pop(20).error
    assert [each.rewards for each in scores] == [[1]] * 23


def test_the_time_limit_is_for_one_call_and_not_for_importing(tmp_path):
    file = tmp_path / "slow.py"
    file.write_text(
        "import time\ntime.sleep(0.6)\ndef f(solution_str): return time.sleep(0.1) or 1"
    )
    with Scorer(Config(reward=f"{file}:f", reward_workers=1, reward_timeout_s=0.4)) as scorer:
        assert submit(scorer, *"abcdef").result(60).rewards == [1] * 6


def test_slow_rounds_spread_over_the_workers():
    with Scorer(Config(reward_workers=2), obey) as scorer:
        pids = set()

        def both_have_scored():
            futures = [submit(scorer, "0.05") for _ in range(4)]
            pids.update(future.result(60).metrics["rewards/obey/pid"] for future in futures)
            return len(pids) == 2

        eventually(both_have_scored)


@pytest.mark.parametrize("busy", [False, True])
def test_pitfall_32_a_killed_worker_is_replaced_and_its_round_is_scored(busy):
    with Scorer(Config(reward_workers=1), obey) as scorer:
        worker = psutil.Process(int(submit(scorer, "0").result(60).metrics["rewards/obey/pid"]))
        if busy:
            future = submit(scorer, "0.3")
            eventually(future.running)
        worker.kill()
        scores = (future if busy else submit(scorer, "0")).result(30)
    assert scores.rewards == [1]
    assert scores.metrics["rewards/obey/pid"] != worker.pid


@pytest.mark.parametrize("ending", ["return", "raise"])
def test_a_fork_of_the_worker_never_answers(ending):
    def forks(solution_str):
        if pid := os.fork():
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == (ending == "raise")
        elif ending == "raise":
            raise ValueError
        return float(solution_str)

    with Scorer(Config(reward_workers=1), forks) as scorer:
        assert [submit(scorer, text).result(30).rewards for text in "010"] == [[0], [1], [0]]


def test_a_reward_can_run_a_local_function_in_a_process():
    def sandboxed(solution_str):
        process = multiprocessing.Process(target=lambda: sys.exit(int(solution_str)))
        process.start()
        process.join()
        return process.exitcode

    with Scorer(Config(reward_workers=1), sandboxed) as scorer:
        assert [submit(scorer, text).result(30).rewards for text in "01"] == [[0], [1]]


@pytest.mark.parametrize("given_as", ["file", "object"])
@pytest.mark.parametrize(
    ("python", "code"),
    [
        ((3, 14), "def compute_score(solution_str: NotImported) -> Nor: return 0.5"),
        (
            (3, 15),
            "lazy import math\nlazy from math import pi\n"
            "def compute_score(solution_str): return math.cos(2 * pi) / 2",
        ),
    ],
    ids=["annotations", "imports"],
)
def test_a_reward_may_use_what_python_evaluates_lazily(tmp_path, python, code, given_as):
    if sys.version_info < python:
        pytest.skip("needs a later Python")
    (path := tmp_path / "mine.py").write_text(code)
    exec(code, notebook := {"__name__": "__main__"})
    objects = [notebook["compute_score"]] if given_as == "object" else None
    with Scorer(Config(reward=(str(path),), reward_workers=1), objects) as scorer:
        assert submit(scorer, "").result(30).rewards == [0.5]


def test_a_reward_file_can_choose_its_own_start_method(tmp_path):
    (path := tmp_path / "mine.py").write_text(
        "import multiprocessing as mp\n"
        "mp.set_start_method('spawn')\n"
        "def compute_score(solution_str): return mp.get_start_method() == 'spawn'\n"
    )
    with Scorer(Config(reward=(str(path),), reward_workers=1)) as scorer:
        assert submit(scorer, "").result(30).rewards == [1]


@pytest.mark.parametrize("ending", ["0", "die"])
def test_daemons_end_with_their_worker_however_it_ends(tmp_path, ending):
    def starts(solution_str):
        os.system(f"setsid sleep 60 & echo $! >> {tmp_path}/pids")
        return obey(solution_str)

    with Scorer(Config(reward_workers=1), starts) as scorer:
        submit(scorer, ending).result(60)
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "pids").read_text().split())


def test_a_worker_is_the_first_to_go_when_memory_runs_out():
    def reads(completions):
        return [int(Path("/proc/self/oom_score_adj").read_text()) / 1000]

    with Scorer(Config(reward_workers=1), reads) as scorer:
        assert submit(scorer, "").result(60).rewards == [1]


def test_a_generator_may_raise_and_a_long_error_is_cut():
    def lazy(completions):
        yield len(completions[0]) or {}["x" * 10**6]

    with Scorer(Config(reward_workers=1), lazy) as scorer:
        assert submit(scorer, "a").result(60).rewards == [1]
        error = submit(scorer, "").result(60).error
    assert "raised KeyError" in error and len(error) < 2000


def test_a_full_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", functools.partial(open, "/dev/full", "r+b"))
    with pytest.raises(NguError, match=r"No space left.*TMPDIR"):
        Scorer(Config())


def test_closing_ends_stuck_workers_and_fails_their_rounds():
    before = set(started_here())
    with Scorer(Config(reward_workers=1), obey) as scorer:
        futures = [submit(scorer, "hang") for _ in range(3)]
        eventually(futures[0].running)
    assert set(started_here()) <= before
    assert all(isinstance(future.exception(0), RuntimeError) for future in futures)


TRAINER = """
import signal, sys
from ngu.config import Config
from ngu.problem import Problem
from ngu.rewards import Scorer
signal.signal(signal.SIGINT, signal.default_int_handler)
with Scorer(Config(reward=sys.argv[1], reward_workers=1)) as scorer:
    future = scorer.submit(Problem(0, "", [], "4", {}), ["4"].copy, [[1]], 0)
    try:
        future.result()
    except KeyboardInterrupt:
        print(future.result().rewards)
"""
STUCK = """
import subprocess
def f(completions):
    subprocess.Popen(["sleep", "60"], start_new_session=True)
    print("busy")
    sum(range(10**15))
"""


@pytest.fixture
def trainer(tmp_path):
    """Starts a trainer with the given reward file, and returns once that has printed "busy"."""
    started = []

    def start(code):
        (tmp_path / "mine.py").write_text(code)
        process = subprocess.Popen(
            [sys.executable, "-c", TRAINER, f"{tmp_path}/mine.py:f"],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        started.append(psutil.Process(process.pid))
        assert process.stdout.readline() == "busy\n"
        started.extend(started[0].children(recursive=True))
        return process, started[1:]

    yield start
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize(
    ("stop", "code"),
    [
        (signal.SIGKILL, STUCK),
        (signal.SIGTERM, STUCK),
        (signal.SIGKILL, STUCK + "f([])"),
        (signal.SIGINT, STUCK + "f([])"),
    ],
    ids=["killed", "terminated", "killed-in-start-up", "interrupted-in-start-up"],
)
def test_pitfall_33_no_descendant_outlives_the_trainer(trainer, stop, code):
    process, descendants = trainer(code)
    assert len(descendants) >= 2
    process.send_signal(stop)
    process.wait(15)
    eventually(lambda: all(map(is_gone, descendants)))


def test_the_terminals_ctrl_c_leaves_workers_scoring(trainer):
    code = "import time\ndef f(completions):\n    time.sleep(0.2)\n    print('busy')\n"
    process, _ = trainer(code + "    time.sleep(0.3)\n    return [1]")
    os.killpg(process.pid, signal.SIGINT)
    assert process.stdout.read() == "[1.0]\n"  # a retry would print "busy" again
