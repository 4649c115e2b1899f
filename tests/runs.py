"""Ways to run `train` in this process: on a script, or on a tiny model."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest

from ngu import Config
from ngu.run.checkpoint import read_state
from ngu.run.folder import checkpoints
from ngu.train import Loop, train
from tests import scripted
from tests.processes import eventually, is_gone

REWARD = '''
def digits(completions, **kwargs):
    """Solved when the first two characters are digits."""
    return [float(len(text) > 1 and text[:2].isdigit()) for text in completions]
'''


@dataclass
class Lab:
    """A tiny model, data and a reward on disk, and ways to train on them."""

    model: str
    root: Path
    monkeypatch: pytest.MonkeyPatch

    def __post_init__(self):
        self.data, self.reward = self.root / "data.jsonl", self.root / "reward.py"
        self.data.write_text("".join(json.dumps(row) + "\n" for row in scripted.prompts(40)))
        self.reward.write_text(REWARD)
        self.out = self.root / "run"

    def settings(self, **changes):
        return {
            "model": self.model,
            "data": str(self.data),
            "reward": f"{self.reward}:digits",
            "out": str(self.out),
            "device": "cpu",
            "dtype": "float32",
            "prompts_per_batch": 4,
            "max_new_tokens": 8,
            "steps": 4,
            "retry_prob": 0.75,
            "lr": 1e-3,
            "reward_workers": 1,
            "eval_every": 0,
            "tensorboard": False,
        } | changes

    def flags(self, **changes):
        words = []
        for name, value in self.settings(**changes).items():
            name = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{'' if value else 'no-'}{name}")
            elif isinstance(value, list):
                words += [f"--{name}", *value]
            else:
                words.append(f"--{name}={value}")
        return words

    def train(self, *objects, **changes):
        return train(Config(**self.settings(**changes)), *objects)

    def start(self, environment=None, launcher=(), **changes):
        """Run the command line in a process of its own."""
        command = [sys.executable, *launcher, "-m", "ngu.train", *self.flags(**changes)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=environment, text=True, **pipes)

    def wait_for_steps(self, count, process):
        path = self.out / "metrics.jsonl"
        while not path.exists() or path.read_text().count("\n") < count:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.02)

    def play(self, script, rows=40, **changes):
        """Train on a script or a scripted sampler. Returns the batches that the learner got."""
        sampler = script if isinstance(script, scripted.Sampler) else scripted.Sampler(script)
        engine = SimpleNamespace(sampler=sampler, learner=scripted.Learner())
        self.monkeypatch.setattr("ngu.engine.load_engine", lambda *args: engine)
        data = scripted.prompts(rows) if isinstance(rows, int) else rows
        self.train(data, scripted.tenths, **changes)
        return engine.learner.batches

    def after(self, method, action, owner=Loop):
        """Call `action(self)` each time that this method returns."""
        original = getattr(owner, method)

        def wrapped(instance, *args):
            result = original(instance, *args)
            action(instance)
            return result

        self.monkeypatch.setattr(owner, method, wrapped)

    def lines(self, name):
        return scripted.lines(self.out, name)

    def column(self, name, field):
        return [line[field] for line in self.lines(name)]


def torchrun(ranks):
    loopback = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    return ("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback)


def finish(process):
    text = process.communicate(timeout=300)[0]
    assert process.returncode == 0, text[-6000:]


def assert_no_chain_is_lost(folder, outstanding):
    """Each chain that was started has ended once, or is live in the last checkpoint."""
    state = read_state(checkpoints(folder)[-1])[0]["loop"]
    ended = [r["chain"] for r in scripted.lines(folder, "rounds") if r["decision"] != "retry"]
    live = [number for number, _ in state["chains"]]
    assert len(live) == outstanding
    assert sorted(ended + live) == list(range(state["next_chain"]))


def assert_all_end(processes):
    assert processes
    eventually(lambda: all(map(is_gone, processes)))
