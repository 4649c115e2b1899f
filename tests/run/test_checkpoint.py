"""Saving, stopping and resuming."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ngu import NguError
from ngu.engine import TOY_PARAMETERS
from ngu.errors import Interrupted
from ngu.learner import storage
from ngu.run import checkpoint
from ngu.run.cli import parse
from ngu.train import train
from tests import runs
from tests.audit import audit
from tests.scripted import lines


def history(folder):
    """All that a run logged and learnt, but for its timings."""
    logs = [
        [{k: v for k, v in line.items() if not k.endswith("_s")} for line in lines(folder, name)]
        for name in ("rounds", "metrics", "samples")
    ]
    return logs, (checkpoint.checkpoints(folder)[-1] / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "settings",
    [{"staleness": 0}, {"staleness": 1, "kl": 0.1}, {"staleness": 3, "dtype": "bfloat16"}],
)
def test_pitfall_35_six_steps_equal_three_and_three(lab, settings, device):
    settings = settings | {"device": device.type}
    lab.train(steps=6, out=lab.root / "unbroken", **settings)
    lab.train(steps=3, **settings)
    train(parse(["--resume", "--out", str(lab.out), "--steps", "6"]))
    assert history(lab.out) == history(lab.root / "unbroken")
    assert audit(lab.out)["failed"]
    clock = lab.column("metrics", "wall_s")
    assert clock == sorted(clock)


@pytest.mark.parametrize(("number", "turn"), [(signal.SIGINT, 3), (signal.SIGTERM, 21)])
def test_pitfall_35_a_signal_in_mid_batch_saves_and_changes_nothing(lab, number, turn):
    lab.monkeypatch.setattr("ngu.engine.TOY_PARAMETERS", 0)  # a token a turn, as for real models
    settings = {"staleness": 2, "eval_every": 2}
    lab.train(out=lab.root / "unbroken", **settings)
    lab.after("generate", lambda loop: loop.state.turns == turn and signal.raise_signal(number))
    with pytest.raises(Interrupted):
        lab.train(**settings)
    lab.train(resume=True, **settings)
    assert history(lab.out) == history(lab.root / "unbroken")
    assert lab.lines("eval") == lines(lab.root / "unbroken", "eval")


def test_after_a_crash_every_log_holds_each_step_once(lab):
    settings = {"steps": 6, "save_every": 2, "eval_every": 1, "tensorboard": True}
    crashes = [3]
    lab.after("evaluate_if_due", lambda loop: loop.state.version in crashes and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        lab.train(**settings)
    crashes.clear()
    with (lab.out / "eval.jsonl").open("a") as file:
        file.write('{"step": 4, "prob')
    lab.train(resume=True, **settings)
    assert lab.column("metrics", "step") == [1, 2, 3, 4, 5, 6]
    assert lab.column("eval", "step") == [0, 1, 2, 3, 4, 5, 6]
    assert audit(lab.out)["contrast"] == 24
    board = EventAccumulator(str(lab.out / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("reward")] == [1, 2, 3, 4, 5, 6]
    assert [path.name for path in checkpoint.checkpoints(lab.out)] == [
        "checkpoint-4",
        "checkpoint-6",
    ]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_under_tensorboard_is_a_plain_error(lab, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write = "tensorboard.summary.writer.record_writer.RecordWriter.write"
    lab.after("generate", lambda _: monkeypatch.setattr(write, full))
    with pytest.raises(NguError, match=r"cannot write to .*No space"):
        lab.train(steps=2, tensorboard=True)


@pytest.mark.parametrize("python", ["3.11", None])
def test_a_run_resumes_under_a_python_that_describes_its_reward_differently(lab, capsys, python):
    with pytest.MonkeyPatch.context() as earlier:
        earlier.setattr("ngu.run.run.PYTHON", python)
        earlier.setattr("ngu.rewards.scorer.digest", lambda *_: "other bytecode")
        lab.train(steps=1)
    with pytest.raises(NguError, match="the rewards changed"):
        lab.train(steps=2, resume=True, reward="math")
    lab.train(steps=2, resume=True)
    assert "cannot be compared" in "".join(capsys.readouterr())
    assert lab.column("metrics", "step") == [1, 2]
    lab.reward.write_text(runs.REWARD.replace(":2", ":1"))
    with pytest.raises(NguError, match="the rewards changed"):
        lab.train(steps=3, resume=True)


def test_resuming_refuses_other_data_rewards_or_settings_and_loses_nothing(lab):
    lab.train(steps=2)
    before = history(lab.out)
    for path, old, new, what in [
        (lab.data, "7+1", "7+2", "data"),
        (lab.reward, ":2", ":1", "rewards"),
    ]:
        text = path.read_text()
        path.write_text(text.replace(old, new))
        with pytest.raises(NguError, match=f"the {what} changed"):
            lab.train(resume=True)
        path.write_text(text)
    with pytest.raises(NguError, match="--retry-prob changed"):
        lab.train(resume=True, retry_prob=0.1)
    with pytest.raises(NguError, match="already past"):
        lab.train(resume=True, steps=1)
    assert history(lab.out) == before
    lab.train(resume=True, data=lab.data.rename(lab.root / "moved.jsonl"))


def test_pitfall_36_a_full_disk_leaves_the_earlier_checkpoint(lab):
    lab.train(steps=1, keep_checkpoints=1)

    def full(descriptor):
        if ".partial" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with lab.monkeypatch.context() as patch, pytest.raises(NguError, match="No space left"):
        patch.setattr(os, "fsync", full)
        lab.train(steps=2, keep_checkpoints=1, resume=True)
    assert [path.name for path in lab.out.iterdir() if path.is_dir()] == ["checkpoint-1"]
    assert lab.train(steps=2, keep_checkpoints=1, resume=True).name == "checkpoint-2"


def test_resuming_a_finished_run_ends_the_pruning_that_a_kill_cut_short(lab):
    lab.train(steps=2, save_every=1)
    (lab.out / checkpoint.SCRATCH / "resume").mkdir(parents=True)
    lab.train(steps=2, keep_checkpoints=1, resume=True)
    assert [path.name for path in lab.out.iterdir() if path.is_dir()] == ["checkpoint-2"]


def test_settings_are_read_without_the_cache(tmp_path):
    text = bytearray(b'{"format": 2, "settings": {"steps": 7}}')
    (tmp_path / checkpoint.STATE).parent.mkdir()
    save_file({"json": torch.frombuffer(text, dtype=torch.uint8)}, tmp_path / checkpoint.STATE)
    assert checkpoint.read_config(tmp_path).steps == 7


@pytest.mark.parametrize("name", [checkpoint.STATE, storage.OPTIMIZER.format(0)])
def test_a_damaged_checkpoint_is_named(lab, name):
    os.truncate(lab.train(steps=1) / name, 100)
    with pytest.raises(NguError, match=r"cannot resume from .*checkpoint-1"):
        lab.train(resume=True)


@pytest.mark.parametrize(("version", "toy_parameters"), [(1, 0), (2, TOY_PARAMETERS)])
def test_a_stored_run_folder_resumes_whole(tmp_path, monkeypatch, version, toy_parameters):
    """Each was stopped in mid-batch, with sequences in flight and chains that had been retried."""
    monkeypatch.setattr("ngu.engine.TOY_PARAMETERS", toy_parameters)  # the pace that made it
    resume_stored(version, tmp_path, monkeypatch)
    fields = ("chain", "round", "version", "rewards", "lengths", "decision")
    resumed, unbroken = (
        [[line[name] for name in fields] for line in lines(folder, "rounds")]
        for folder in ("run", "unbroken")
    )
    assert resumed == unbroken


def test_format_1_loses_nothing_at_todays_pace_either(tmp_path, monkeypatch):
    config = resume_stored(1, tmp_path, monkeypatch)
    assert audit("run")["contrast"] == sum(line["groups"] for line in lines("run", "metrics"))
    runs.assert_no_chain_is_lost(Path("run"), config.outstanding_rounds)


def resume_stored(version, tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / f"cases/format-{version}"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    train(config := parse(["--resume", "--out", "run"]))
    return config
