"""The quickstart on three seeds, each in a process of its own: scores, time and peak memory."""

import sys
import tempfile

from bench import timing
from tests.scripted import lines


def main() -> None:
    for seed in range(3):
        with tempfile.TemporaryDirectory() as out:
            result = timing.command(
                [sys.executable, "-m", "ngu.train", f"--seed={seed}", f"--out={out}"]
            )
            for name, line in zip(("before", "after"), lines(out, "eval"), strict=True):
                rungs = {rung: bucket["pass@1"] for rung, bucket in line["buckets"].items()}
                result[name] = {"all": line["pass@1"], **rungs}
        timing.save(timing.RESULTS / "quickstart.json", f"seed {seed}", result)


if __name__ == "__main__":
    main()
