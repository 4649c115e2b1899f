import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SHAPES = ["Qwen2.5-0.5B", "Qwen3-0.6B", "Qwen3-4B", "SmolLM2-135M", "tiny"]


def test_every_kernel_compiles_for_sm_90_without_spills():
    sources = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
    jitted = re.findall(r"@triton\.jit.*\ndef (\w+)", sources)
    launched = {name for name in jitted if f"{name}[" in sources}
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compile_for_h100", *SHAPES],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    report = json.loads(output)
    for shape in SHAPES:
        assert {entry["kernel"] for entry in report[shape]} == launched
        assert shape == "tiny" or [entry for entry in report[shape] if entry["spilled"]] == []
        assert max(entry["shared"] for entry in report[shape]) <= 227 * 1024
