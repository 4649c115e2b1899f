"""The quickstart on three seeds, each in a process of its own: scores, time and peak memory."""

import os
import subprocess
import sys
import tempfile
import time

from bench import timing
from tests.scripted import lines


def main() -> None:
    for seed in range(3):
        with tempfile.TemporaryDirectory() as out:
            started = time.monotonic()
            command = [sys.executable, "-m", "ngu.train", f"--seed={seed}", f"--out={out}"]
            _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
            assert status == 0
            result = {
                "s": round(time.monotonic() - started),
                "peak_gb": usage.ru_maxrss * 1024 / 1e9,
            }
            for name, line in zip(("before", "after"), lines(out, "eval"), strict=True):
                rungs = {rung: bucket["pass@1"] for rung, bucket in line["buckets"].items()}
                result[name] = {"all": line["pass@1"], **rungs}
        timing.save(timing.RESULTS / "quickstart.json", f"seed {seed}", result)


if __name__ == "__main__":
    main()
