"""The prompt queue beside its peers, from C++ and from Python."""

import ctypes
import os
import queue
import statistics
import subprocess
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench import timing
from ngu._queue import PromptQueue

ROOT = Path(__file__).parents[1]
PAIRS = 10
CPP_PEERS = ["boost", "mutex_deque", "moodycamel", "tbb"]
CPP_ITEMS = 80_000
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = sorted({2, max(2, min(CORES, 16) // 2 * 2)})

Trial = Callable[[], float]  # Does the work, checks its answer, and returns nanoseconds an item.


def compare(benchmark: BenchmarkFixture, ours: Trial, peers: dict[str, Trial]) -> None:
    """Record each peer's time over ours, from adjacent runs in alternating order."""
    for trial in [ours, *peers.values()]:
        trial()
    info = benchmark.extra_info
    for name, peer in {**peers, "itself": ours}.items():  # Against itself shows the noise.
        info[f"speedup_vs_{name}"] = timing.spread(timing.paired(ours, peer, PAIRS))
    info["ns_per_item"] = timing.spread([ours() for _ in range(PAIRS)])
    info["cores"] = CORES
    benchmark.pedantic(ours, rounds=5)


@pytest.fixture(scope="module")
def library(tmp_path_factory: pytest.TempPathFactory) -> ctypes.CDLL:
    """bench/cpp, built with every peer that the compiler finds."""
    path = tmp_path_factory.mktemp("cpp") / "throughput.so"
    build = [os.environ.get("CXX", "c++"), "-std=c++17", "-O3", "-DNDEBUG", "-pthread", "-shared"]
    build += ["-fPIC", "-fvisibility-inlines-hidden", "-Icsrc", "bench/cpp/throughput.cpp"]
    build += ["-o", str(path)]
    try:
        subprocess.run([*build, "-DWITH_TBB", "-ltbb"], cwd=ROOT, check=True, capture_output=True)
        return ctypes.CDLL(str(path))
    except (subprocess.CalledProcessError, OSError):  # TBB's headers or library are missing.
        subprocess.run(build, cwd=ROOT, check=True)
        return ctypes.CDLL(str(path))


@pytest.mark.benchmark(group="queue from C++")
@pytest.mark.parametrize("capacity", [64, 16_384])
@pytest.mark.parametrize(
    ("roles", "threads"),
    # "both": each thread pushes and pops in turn. "split": half push and half pop.
    [("both", 1), *((roles, threads) for roles in ("both", "split") for threads in THREADS)],
)
def test_cpp_throughput(
    benchmark: BenchmarkFixture, library: ctypes.CDLL, roles: str, threads: int, capacity: int
) -> None:
    split = roles == "split"
    producers = threads // 2 if split else threads
    items = CPP_ITEMS // producers

    def trial(name: str) -> float:
        run = getattr(library, f"run_{name}")
        run.argtypes = [ctypes.c_int, ctypes.c_bool, ctypes.c_int, ctypes.c_int]
        run.restype = ctypes.c_double
        elapsed_s = run(threads, split, capacity, items)
        assert elapsed_s > 0, f"{name} lost, doubled or changed an item"
        return elapsed_s * 1e9 / (items * producers)

    peers = {name: partial(trial, name) for name in CPP_PEERS if hasattr(library, f"run_{name}")}
    benchmark.extra_info["peers_not_installed"] = [name for name in CPP_PEERS if name not in peers]
    compare(benchmark, partial(trial, "ngu"), peers)


@pytest.mark.benchmark(group="queue from Python")
@pytest.mark.parametrize("capacity", [pytest.param(4, marks=pytest.mark.tiny), 16, 4096])
def test_python_throughput(benchmark: BenchmarkFixture, capacity: int) -> None:
    """Fill and drain. queue.Queue gets a plain tuple and reads the same two times."""
    chains = range(capacity)
    repeats = 8192 // capacity
    ours_queue = PromptQueue(capacity)
    peer_queue = queue.Queue[tuple[int, int, int, float]](capacity)

    def ours() -> int:
        put, get, total = ours_queue.put, ours_queue.get, 0
        for chain in chains:
            put(chain, 1, 2)
        for position in chains:
            request = get()
            total += request.chain == position and request.waited_s >= 0
        return total

    def peer() -> int:
        put, get, now, total = peer_queue.put, peer_queue.get, time.monotonic, 0
        for chain in chains:
            put((chain, 1, 2, now()))
        for position in chains:
            request = get()
            total += request[0] == position and now() - request[3] >= 0
        return total

    def trial(fill_and_drain: Callable[[], int]) -> float:
        start_ns = time.perf_counter_ns()
        in_order = sum(fill_and_drain() for _ in range(repeats))
        elapsed_ns = time.perf_counter_ns() - start_ns
        assert in_order == repeats * capacity
        return elapsed_ns / in_order

    compare(benchmark, partial(trial, ours), {"queue_Queue": partial(trial, peer)})


@pytest.mark.benchmark(group="queue wake-up")
def test_python_wake_up(benchmark: BenchmarkFixture) -> None:
    """Median time from a put to the return of a get that was asleep in another thread."""
    count = 100

    def trial(put: Callable[[int], object], get: Callable[[], tuple]) -> float:
        woken: list[tuple[int, int]] = []
        received = threading.Semaphore(0)

        def consume() -> None:
            for _ in range(count):
                woken.append((get()[0], time.perf_counter_ns()))
                received.release()

        consumer = threading.Thread(target=consume, daemon=True)
        consumer.start()
        sent_ns = []
        for chain in range(count):
            time.sleep(1e-4)  # Lets the consumer fall asleep.
            sent_ns.append(time.perf_counter_ns())
            put(chain)
            assert received.acquire(timeout=10)
        consumer.join()
        assert [chain for chain, _ in woken] == list(range(count))
        return statistics.median(woken_ns - sent_ns[chain] for chain, woken_ns in woken)

    ours, peer = PromptQueue(1), queue.Queue[tuple[int, int, int]](1)
    compare(
        benchmark,
        partial(trial, lambda chain: ours.put(chain, 1, 2), ours.get),
        {"queue_Queue": partial(trial, lambda chain: peer.put((chain, 1, 2)), peer.get)},
    )
