"""The prompt queue: from Python, then from C++ under contention."""

import os
import platform
import shutil
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from random import Random

import pytest

from ngu._queue import PromptQueue, QueueClosed, Request

ROOT = Path(__file__).parents[1]
HANG_S = 60  # Only a hang takes this long.


def take(queue: PromptQueue, timeout_s: float | None = 0) -> Request:
    request = queue.get(timeout_s)
    assert request is not None
    return request


def full_queue() -> PromptQueue:
    queue = PromptQueue(1)
    queue.put(1, 0, 0)
    return queue


@pytest.fixture
def pool() -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


def test_request_carries_its_fields_and_age() -> None:
    queue = PromptQueue(capacity=3)
    assert queue.put(chain=2**63 - 1, round=5, version=7) is True
    request = take(queue)
    assert (request.chain, request.round, request.version) == (2**63 - 1, 5, 7)
    assert (request.age(7), request.age(current_version=11)) == (0, 4)


def test_times_are_on_the_monotonic_clock() -> None:
    queue = PromptQueue(1)
    before_put = time.monotonic()
    queue.put(0, 0, 0)
    after_put = time.monotonic()
    time.sleep(0.001)
    before_get = time.monotonic()
    request = take(queue)
    after_get = time.monotonic()
    assert before_put <= request.queued_s <= after_put
    assert before_get - request.queued_s <= request.waited_s <= after_get - request.queued_s


@pytest.mark.parametrize("capacity", [1, 2, 3, 255, 256, 257, 1000])
def test_behaves_as_a_bounded_deque(capacity: int) -> None:
    random = Random(capacity)
    queue, model = PromptQueue(capacity), deque[tuple[int, int, int]]()
    assert queue.capacity == capacity
    # Long lopsided phases reach both full and empty, and go round the ring several times.
    for put_share in [0.9, 0.5, 0.1] * 4:
        for step in range(2000):
            if random.random() < put_share:
                entry = (random.getrandbits(63), step, random.randrange(100))
                has_room = len(model) < capacity
                assert queue.put(*entry, timeout_s=0) == has_room
                if has_room:
                    model.append(entry)
            elif model:
                request = take(queue)
                assert (request.chain, request.round, request.version) == model.popleft()
            else:
                assert queue.get(timeout_s=0) is None
            assert len(queue) == len(model)


@pytest.mark.parametrize("capacity", [0, -1, 2**24 + 1])
def test_bad_capacity_is_refused(capacity: int) -> None:
    with pytest.raises(ValueError, match="capacity"):
        PromptQueue(capacity)


@pytest.mark.parametrize("timeout_s", [-1, float("nan")])
def test_bad_timeout_is_refused(timeout_s: float) -> None:
    with pytest.raises(ValueError, match="timeout_s"):
        PromptQueue(1).put(0, 0, 0, timeout_s)
    with pytest.raises(ValueError, match="timeout_s"):
        full_queue().get(timeout_s)


def test_timeouts_leave_the_queue_unchanged() -> None:
    queue = full_queue()
    assert queue.put(2, 0, 0, timeout_s=0.01) is False
    assert take(queue).chain == 1
    assert queue.get(timeout_s=0.01) is None


@pytest.mark.parametrize("timeout_s", [None, HANG_S, float("inf")])
def test_get_waits_for_a_request(pool: ThreadPoolExecutor, timeout_s: float | None) -> None:
    queue = PromptQueue(1)
    getter = pool.submit(take, queue, timeout_s)
    assert not wait([getter], timeout=0.12).done  # Outlasts two checks for signals.
    queue.put(9, 0, 0)
    assert getter.result(HANG_S).chain == 9


def test_blocked_put_is_stamped_when_it_enters(pool: ThreadPoolExecutor) -> None:
    queue = full_queue()
    putter = pool.submit(queue.put, 2, 0, 0)
    assert not wait([putter], timeout=0.02).done
    before_room = time.monotonic()
    assert take(queue).chain == 1
    assert putter.result(HANG_S) is True
    assert take(queue).queued_s >= before_room


def test_threads_lose_double_and_reorder_nothing(pool: ThreadPoolExecutor) -> None:
    queue, chains, rounds = PromptQueue(4), range(4), range(1000)

    def produce(chain: int) -> None:
        for round in rounds:
            assert queue.put(chain, round, 0, HANG_S)

    producers = [pool.submit(produce, chain) for chain in chains]
    consumers = [pool.submit(lambda: [take(queue, HANG_S) for _ in rounds]) for _ in chains]
    for producer in producers:
        producer.result()
    shares = [[(r.chain, r.round) for r in consumer.result()] for consumer in consumers]
    assert sorted(e for share in shares for e in share) == [(c, r) for c in chains for r in rounds]
    for share in shares:
        assert sorted(share, key=lambda entry: entry[0]) == sorted(share)
    assert len(queue) == 0


def test_close_cancels_every_blocked_call(pool: ThreadPoolExecutor) -> None:
    empty, full = PromptQueue(1), full_queue()
    calls = [pool.submit(empty.get, timeout_s) for timeout_s in (None, HANG_S)]
    calls += [pool.submit(full.put, 2, 0, 0, timeout_s) for timeout_s in (None, HANG_S)]
    assert not wait(calls, timeout=0.02).done
    empty.close()
    full.close()
    for call in calls:
        assert isinstance(call.exception(HANG_S), QueueClosed)


def test_closed_queue_refuses_blocking_calls_but_can_be_drained() -> None:
    queue = PromptQueue(2)
    queue.put(1, 0, 0)
    assert not queue.closed
    queue.close()
    assert queue.closed
    with pytest.raises(QueueClosed):
        queue.get()
    with pytest.raises(QueueClosed):
        queue.put(2, 0, 0)
    assert take(queue).chain == 1
    assert queue.get(timeout_s=0) is None


def run(*command: str | Path) -> str:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=HANG_S)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("call", ["queue.get()", "queue.put(0, 0, 0); queue.put(0, 0, 0)"])
def test_ctrl_c_interrupts_a_blocked_call(call: str) -> None:
    script = f"""
import os, signal, threading
from ngu._queue import PromptQueue
signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs inherit SIG_IGN.
queue = PromptQueue(1)
try:
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    {call}
except KeyboardInterrupt:
    print("interrupted")
"""
    assert run(sys.executable, "-c", script) == "interrupted\n"


def test_exit_is_clean_while_a_daemon_thread_is_blocked() -> None:
    script = """
import os, sys, threading, time
from ngu._queue import PromptQueue
class SlowExit:  # Keeps the interpreter finalising until the thread has asked for the GIL.
    def __del__(self, sleep=time.sleep, write=os.write):
        sleep(0.15)
        write(1, b"finalised")
sys.slow_exit = SlowExit()
threading.Thread(target=PromptQueue(1).get, daemon=True).start()
time.sleep(0.02)
"""
    assert run(sys.executable, "-c", script) == "finalised"


@pytest.fixture(scope="module", params=["-fsanitize=thread", "-O2"])
def contention(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> list[str | Path]:
    """The C++ test's command. The sanitizer finds races; the plain build reaches rarer states."""
    program = tmp_path_factory.mktemp("cpp") / "contention"
    flags = ["-std=c++17", "-O1", "-g1", "-Wall", "-Wextra", "-pthread", request.param]
    run(os.environ.get("CXX", "c++"), *flags, "-Icsrc", "tests/cpp/contention.cpp", "-o", program)
    # Older sanitizers crash under recent kernels' address randomisation. Containers may forbid
    # turning it off.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if shutil.which("setarch") and subprocess.run([*fixed_addresses, "true"]).returncode == 0:
        return [*fixed_addresses, program]
    return [program]


@pytest.mark.parametrize(
    "case",
    [
        # Producers, consumers, capacity, rounds from each producer.
        "spinning 4 4 1 2000",
        "spinning 4 4 256 40000",
        "spinning 6 1 7 5000",
        "spinning 1 6 7 30000",
        "sleeping 1 1 1 3000",
        "sleeping 4 4 3 2000",
        "pairs 6 8 30000",  # Threads, capacity, rounds.
        "close 100",
        "stalled_push",
        "stalled_pop",
        "wake_before_sleep",
    ],
)
def test_cpp_under_contention(contention: list[str | Path], case: str) -> None:
    run(*contention, *case.split())
