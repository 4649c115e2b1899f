"""The shared timer, the hardware's measured limits, and the record of where a result came from."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ngu.kernels.matmul import project

Work = Callable[[], object]
RESULTS = Path(__file__).parent / "results"


def seconds(work: Work, device: torch.device) -> float:
    """Launches are included: a kernel that the host cannot feed is slow for users too."""
    if device.type == "cpu":
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def command(words: list[str]) -> dict[str, float]:
    """The time and peak memory of a command, which must succeed."""
    started = time.perf_counter()
    # A small process in between, since a child's peak starts from its parent's.
    measure = (
        "import os, subprocess as s, sys; p = s.Popen(sys.argv[1:], stdout=s.DEVNULL);"
        "_, status, usage = os.wait4(p.pid, 0); print(usage.ru_maxrss); assert not status"
    )
    peak_kb = subprocess.check_output([sys.executable, "-S", "-c", measure, *words])
    return {
        "s": round(time.perf_counter() - started, 2),
        "peak_gb": round(int(peak_kb) * 1024e-9, 2),
    }


def graphed(work: Work, device: torch.device) -> Work:
    """On a GPU, replay `work` from a CUDA graph, as the sampler does."""
    if device.type == "cpu":
        return work
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def paired(ours: Callable[[], float], peer: Callable[[], float], pairs: int) -> list[float]:
    """The peer's time over ours, from adjacent runs in alternating order."""
    times = [(ours(), peer()) if i % 2 else (peer(), ours())[::-1] for i in range(pairs)]
    return [theirs / mine for mine, theirs in times]


def spread(values: list[float]) -> dict[str, float]:
    summary = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return {name: float(f"{value:.4g}") for name, value in summary.items()}


@cache
@torch.no_grad()
def ceilings(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """FLOP/s of a large product, and bytes/s of a large copy."""
    size = 8192 if device.type == "cuda" else 1536
    a, b = torch.randn(2, size, size, device=device, dtype=dtype)
    source = torch.randn(1 << (28 if device.type == "cuda" else 26), device=device)
    target = torch.empty_like(source)
    product_s = min(seconds(way, device) for way in [lambda: a @ b, lambda: project(a, b)] * 6)
    copy_s = min(seconds(lambda: target.copy_(source), device) for _ in range(6))
    return 2 * size**3 / product_s, 2 * source.nbytes / copy_s


def provenance() -> dict[str, Any]:
    described = subprocess.run(
        ["git", "describe", "--always", "--dirty"], capture_output=True, text=True
    )
    cpu = dict(re.findall(r"^(.+?)\t+: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    packages = ("torch", "triton", "transformers", "trl", "liger-kernel", "flash-attn")
    return {
        "commit": os.environ.get("NGU_COMMIT") or described.stdout.strip(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "cpu": cpu.get("model name", platform.machine()),
        "cpu_family": cpu.get("cpu family"),  # virtual machines give many generations one name
        "cores": len(os.sched_getaffinity(0)),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "versions": {name: installed[name] for name in packages if name in installed},
    }


def save(path: Path, name: str, result: dict[str, Any]) -> None:
    """Add one result to a JSON file at once, so that a later failure loses nothing."""
    saved = json.loads(path.read_text()) if path.exists() else {"results": {}}
    saved["results"][name] = result
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({**provenance(), "results": saved["results"]}, indent=1) + "\n")


def run_parts(usage: str, parts: list[Callable[[Path], dict[str, Any]]], results: str) -> None:
    """A command that runs the parts named, each in an empty folder, and saves what they return."""
    parser = argparse.ArgumentParser(
        description=usage, formatter_class=argparse.RawTextHelpFormatter
    )
    named = {part.__name__: part for part in parts}
    parser.add_argument("parts", nargs="*", default=list(named), choices=named)
    parser.add_argument("--results", type=Path, default=RESULTS / results)
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            print(name, result := named[name](Path(folder)), flush=True)
        save(args.results, name, result)
