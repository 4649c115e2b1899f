"""`pytest bench/`: each case checks its answer, then times us beside peers and the floor."""

import gc
from functools import partial
from pathlib import Path

import pytest
import torch

from bench import timing
from ngu import hardware
from ngu.config import Config

SUMMARY = []


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="save each result to this JSON file as it comes")
    parser.addoption(
        "--rehearse", action="store_true", help="run only tiny sizes, to test the code"
    )


def pytest_collection_modifyitems(config, items):
    for item in (item for item in items if item.path.parent.name == "bench"):
        sizes = {mark.name for mark in item.iter_markers()} & {"tiny", "cpu", "gpu"}
        if config.getoption("--rehearse") != ("tiny" in sizes):
            item.add_marker(
                pytest.mark.skip(reason="tiny sizes run with --rehearse, and only they")
            )
        elif sizes == {"gpu"} and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        elif sizes == {"cpu"} and torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="a size for CPUs"))


def pytest_terminal_summary(terminalreporter):
    for line in SUMMARY:
        terminalreporter.write_line(line)


@pytest.fixture
def target():
    """The device and dtype that a run would choose here."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    return hardware.choose(Config())


@pytest.fixture(autouse=True)
def _record(request, benchmark):
    yield
    if info := benchmark.extra_info:
        shown = {k: v["median"] if isinstance(v, dict) else v for k, v in info.items()}
        SUMMARY.append(f"{request.node.name}: " + ", ".join(f"{k} {v}" for k, v in shown.items()))
        if path := request.config.getoption("--results"):
            timing.save(path, request.node.name, info)


@pytest.fixture
def compare(benchmark, target):
    """Time `ours` beside each peer. `flops` and `moved` bytes are the least that the job needs."""
    device = target[0]

    def run(ours, peers, flops=0, moved=0, tokens=None, pairs=10, repeats=1):
        times = []

        def time_ours():
            times.append(timing.seconds(ours, device) / repeats)
            return times[-1] * repeats

        info = benchmark.extra_info
        benchmark.pedantic(lambda: timing.seconds(ours, device), rounds=1, warmup_rounds=1)
        for name, peer in peers.items():
            peer()
            ratios = timing.paired(time_ours, partial(timing.seconds, peer, device), pairs)
            info[f"speedup_vs_{name}"] = timing.spread(ratios)
        while len(times) < pairs:
            time_ours()
        info["ms"] = timing.spread([1e3 * time_s for time_s in times])
        median_s = info["ms"]["median"] / 1e3
        rate, bandwidth = timing.ceilings(*target)
        info["times_floor"] = round(median_s / max(flops / rate, moved / bandwidth), 2)
        if tokens:
            info["tokens_per_s"] = round(tokens / median_s)
        return info

    return run
