"""`python -m ngu.train` as a user runs it."""

import os
import signal
import subprocess
import sys
import time
from statistics import fmean

import psutil
import pytest

from ngu import NguError
from ngu.run import cli
from ngu.run.display import printable
from ngu.train import train
from tests import runs, tiny
from tests.audit import audit
from tests.scripted import lines

KILL_IN_SECOND_SAVE = """
import os, runpy
from ngu.run import checkpoint

publish = checkpoint._publish
checkpoint._publish = lambda a, b: os.kill(os.getpid(), 9) if b.name[-1] == "2" else publish(a, b)
runpy.run_module("ngu.train", run_name="__main__")
"""


def test_pitfall_34_two_runs_at_once_each_learn_their_own_weights(lab):
    outs = [lab.root / name for name in "ab"]
    settings = {"steps": 25, "lr": 3e-3, "eval_every": 100, "max_new_tokens": 3}
    processes = [lab.start(out=out, seed=seed, **settings) for seed, out in enumerate(outs)]
    for process, out in zip(processes, outs, strict=True):
        text = process.communicate(timeout=200)[0]
        assert process.returncode == 0, text
        assert all(word in text for word in ("pass rate", "retried", "tokens/s", "step 25"))
        rates = [line["pass_rate"] for line in lines(out, "metrics")]
        assert fmean(rates[-3:]) > fmean(rates[:3]) + 0.25
        assert audit(out)["failed"]
    assert len({(out / "checkpoint-25/model.safetensors").read_bytes() for out in outs}) == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_pitfall_33_a_signal_in_mid_run_leaves_no_process_and_a_run_that_resumes(lab, number):
    process = lab.start(steps=10**6, lr=0)
    lab.wait_for_steps(2, process)
    children = psutil.Process(process.pid).children(recursive=True)
    process.stdout.close()  # as when the signal ends the terminal or `tee` too
    process.send_signal(number)
    assert process.wait(60) == (-number if number == signal.SIGKILL else 128 + number)
    runs.assert_all_end(children)
    assert any(lab.out.glob("checkpoint-*")) == (number != signal.SIGKILL)
    steps = len(lab.lines("metrics")) + 1
    lab.train(steps=steps, lr=0, resume=True)
    assert lab.column("metrics", "step") == list(range(1, steps + 1))


def test_pitfall_36_a_kill_in_the_second_save_leaves_the_first(lab, capsys):
    settings = {"steps": 3, "save_every": 1, "keep_checkpoints": 1}
    done = subprocess.run([sys.executable, "-c", KILL_IN_SECOND_SAVE, *lab.flags(**settings)])
    assert done.returncode == -signal.SIGKILL
    lab.train(resume=True, **settings)
    assert f"Resuming from {lab.out}/checkpoint-1" in capsys.readouterr().out
    assert lab.column("metrics", "step") == [1, 2, 3]
    assert [path.name for path in lab.out.iterdir() if path.is_dir()] == ["checkpoint-3"]


def test_a_dry_run_needs_no_weights_and_one_row_in_any_locale(lab):
    model = lab.root / "model"
    tiny.save(model)
    (model / "model.safetensors").unlink()
    lab.data.write_text('{"prompt": "1+1=", "answer": "\\u00e9\\u001b[2J"}')
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    text = lab.start(ascii_only, model=model, dry_run=True, eval_every=9).communicate(timeout=100)[
        0
    ]
    assert "1 prompts to train on" in text and "1+1=" in text
    assert r"Gold answer: \xe9\x1b[2J" in text
    assert not lab.out.exists()


def test_a_dry_run_calls_the_reward(lab, capsys):
    lab.train(dry_run=True)
    assert "Reward for the completion" in capsys.readouterr().out
    with pytest.raises(NguError, match="raised ZeroDivisionError"):
        lab.train(None, lambda completions: 1 / 0, dry_run=True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "missing.jsonl"}, "missing.jsonl"),
        ({"reward": "missing.py:f"}, "missing.py"),
        ({"prompt_column": "nope"}, "nope"),
        ({"retry_prob": 2}, "--retry-prob"),
        ({"resume": True}, "nothing to resume"),
    ],
)
def test_bad_input_gets_one_line_before_weights_load_and_leaves_no_folder(lab, settings, message):
    lab.monkeypatch.setattr("ngu.engine.load_engine", None)
    lab.monkeypatch.setattr(sys, "argv", ["train", *lab.flags(**settings)])
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        cli.run(lambda args: train(cli.parse(args)))
    assert not lab.out.exists()


def test_a_run_folder_is_never_overwritten_or_shared(lab):
    def intrude(loop):
        with pytest.raises(NguError, match="another run is using"):
            lab.train(resume=True)

    lab.after("finish_step", intrude)
    lab.train(steps=1)
    before = {path: path.stat().st_mtime_ns for path in lab.out.rglob("*")}
    time.sleep(0.01)
    with pytest.raises(NguError, match="already exists"):
        lab.train()
    assert {path: path.stat().st_mtime_ns for path in lab.out.rglob("*")} == before


def test_weights_and_biases_gets_the_metrics(lab):
    pytest.importorskip("wandb")
    lab.monkeypatch.setenv("WANDB_MODE", "offline")
    lab.monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    lab.train(steps=1, eval_every=1, wandb_project="test")
    (log,) = lab.out.glob("wandb/offline-run-*/*.wandb")
    assert b"logp_gap" in log.read_bytes() and b"eval/pass@1" in log.read_bytes()


def test_text_cannot_steer_the_terminal():
    assert printable("a\x1b[31m\x07\x9b\r\n\tb") == "a\\x1b[31m\\x07\\x9b\\r\n\tb"
