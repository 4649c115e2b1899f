"""Build, test and time ngu on a GPU. It needs no network, and each part fits in ten minutes.

    python -m bench.gpu [PART...] [--out FOLDER]

Results are saved as they come, and a part that fails does not stop the others.
With two GPUs and vLLM installed, the part `scale` checks NCCL, FSDP2 and vLLM; it is not run unless
named, and takes longer. `--rehearse` runs the same steps at tiny sizes, on a CPU too.
"""

import argparse
import importlib.util
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PARTS = ("tests", "learn", "kernels", "queue", "sampler", "learner", "loop")


def commands(results: Path, rehearse: bool) -> dict[str, list[str]]:
    bench = ["-m", "pytest", "-q", "--tb=short", "--benchmark-quiet", f"--results={results}"]
    bench += ["--rehearse"] * rehearse
    kernels = ("advantages", "loss_head", "decode_attention", "sampling")
    tests = ["-m", "pytest", "-q", "--tb=short", "--ignore=tests/kernels/test_compile.py"]
    if rehearse:
        tests += ["tests/learner/test_packing.py"]
    else:
        tests += [f"tests/{name}" for name in ("kernels", "sampler", "learner", "model")]
        tests += ["tests/run/test_checkpoint.py"]
        tests += ["-n8"] * bool(importlib.util.find_spec("xdist"))
    loop = ["-m", "bench.versus_trl", "--pairs=1", "--timeout-s=150", f"--results={results}"]
    return {
        "build": ["setup.py", "-q", "build_ext", "--inplace"],
        "tests": tests,
        "scale": ["-m", "pytest", "-q", "--tb=short", "tests/ranks", "tests/workers"],
        "learn": ["-m", "bench.learn", f"--results={results}"],
        "kernels": [*bench, *(f"bench/test_{name}.py" for name in kernels)],
        **{name: [*bench, f"bench/test_{name}.py"] for name in ("queue", "sampler", "learner")},
        "loop": [*loop, "--workloads=tiny"]
        if rehearse
        else [*loop, "--workloads=h100", "--generators", "generate", "static-cache"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--out", type=Path, default=ROOT / "bench/results")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.parts) - {*PARTS, "scale"}:
        parser.error(f"no such part: {', '.join(unknown)}")

    import torch

    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch finds no GPU; --rehearse runs without one")
    if "scale" in args.parts and torch.cuda.device_count() < 2:
        parser.error("the part `scale` needs two GPUs")
    args.out.mkdir(parents=True, exist_ok=True)
    steps = commands(
        args.out.resolve() / ("rehearsal.json" if args.rehearse else "gpu.json"), args.rehearse
    )
    failed = []
    for part in ("build", *(args.parts or PARTS)):
        print(f"== {part}", flush=True)
        started = time.monotonic()
        if subprocess.run([sys.executable, *steps[part]], cwd=ROOT).returncode:
            failed.append(part)
        print(f"== {part} took {time.monotonic() - started:.0f} s", flush=True)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
