"""Several ranks under torchrun: on gloo. The gradient test uses NCCL where there are two GPUs."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ngu import Config
from ngu.learner.storage import OPTIMIZER
from ngu.network import prepare_collectives
from ngu.ranks import team
from tests import runs
from tests.audit import audit
from tests.run.test_checkpoint import history

DEVICES = os.environ | ({} if torch.cuda.device_count() > 1 else {"CUDA_VISIBLE_DEVICES": ""})


def test_pitfall_12_and_31_two_ranks_give_the_single_rank_gradient(tmp_path):
    command = [sys.executable, *runs.torchrun(2), "-m", "tests.ranks.gradients", str(tmp_path)]
    done = subprocess.run(command, env=DEVICES, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-5000:]
    assert "returned a view" not in done.stderr


def optimizer(checkpoint, ranks):
    shards = [load_file(checkpoint / OPTIMIZER.format(rank)) for rank in range(ranks)]
    return {name: torch.cat([s[name] for s in shards]) for name in shards[0] if "exp_avg" in name}


def test_a_stopped_run_resumes_exactly_on_as_many_ranks_and_whole_on_others(lab):
    def start(ranks, steps, **changes):
        return lab.start(launcher=runs.torchrun(ranks), steps=steps, **settings | changes)

    settings = {"staleness": 2, "eval_every": 5}
    process = start(2, 10**6)
    lab.wait_for_steps(2, process)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGTERM)
    assert "Saved step" in process.communicate(timeout=60)[0]
    runs.assert_all_end(children)
    steps = len(lab.lines("metrics")) + 4
    runs.finish(start(2, steps, resume=True))
    runs.finish(start(2, steps, out=lab.root / "unbroken"))
    assert history(lab.out) == history(lab.root / "unbroken")
    assert set(lab.column("rounds", "worker")) == {0, 1}
    by_two, by_one, by_three = (lab.out / f"checkpoint-{steps + i}" for i in range(3))
    assert AutoModelForCausalLM.from_pretrained(by_two).dtype == torch.float32

    def check(loop):
        if loop.state.version == steps:
            restored = loop.learner.weights.optimizer_tensors()
            assert all(restored[name].equal(t) for name, t in optimizer(by_two, 2).items())

    lab.after("evaluate_if_due", check)
    lab.train(resume=True, steps=steps + 1, **settings)
    runs.finish(start(3, steps + 2, resume=True))
    # One step moves the second moment by a thousandth of the squared gradient, which is at most 1.
    before, after = optimizer(by_one, 1), optimizer(by_three, 3)
    added = [after[name] - 0.999 * before[name] for name in before if name.endswith("_sq")]
    assert min(a.min() for a in added) > -1e-9 and 0 < sum(a.sum() for a in added) < 1.01e-3
    assert audit(lab.out)["contrast"] == 4 * (steps + 2)
    runs.assert_no_chain_is_lost(lab.out, outstanding=8)


@pytest.mark.parametrize(
    "settings", [{"data": "missing.csv"}, {"lora_rank": 1, "lora_targets": "x"}]
)
def test_an_error_is_said_once_and_ends_every_rank(lab, settings):
    process = lab.start(launcher=runs.torchrun(2), **settings)
    text = process.communicate(timeout=100)[0]
    assert process.returncode and text.count("error: ") == 1, text


def test_pitfall_33_no_rank_outlives_a_killed_torchrun(lab):
    process = lab.start(launcher=runs.torchrun(2), steps=10**6, lr=0)
    lab.wait_for_steps(1, process)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    runs.assert_all_end(children)
    process.communicate()


@pytest.mark.parametrize(
    ("world", "address", "kept"),
    [("2", "127.0.0.1", {"GLOO", "NCCL"}), ("2", "node1", {"GLOO"}), ("4", "127.0.0.1", set())],
)
def test_collectives_leave_loopback_only_for_peers_on_other_nodes(
    monkeypatch, world, address, kept
):
    monkeypatch.setattr(os, "environ", {"WORLD_SIZE": world, "LOCAL_WORLD_SIZE": "2"})
    prepare_collectives(Config(sampler="vllm", sync_address=address))
    assert {name[:4] for name, value in os.environ.items() if value == "lo"} == kept


@pytest.mark.parametrize(
    ("ours", "given", "chosen"),
    [("192.0.2.7", None, "eth1"), ("192.0.2.7", "ib0", "ib0"), ("127.0.0.1", None, None)],
)
def test_gloo_listens_on_the_way_to_the_first_rank(monkeypatch, ours, given, chosen):
    interfaces = {"lo": "127.0.0.1", "eth0": "198.51.100.7", "eth1": "192.0.2.7"}
    table = {name: [SimpleNamespace(address=address)] for name, address in interfaces.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: table)
    monkeypatch.setattr(team, "facing", lambda address: ours)
    settings = {"MASTER_ADDR": "first", "MASTER_PORT": "29500"}
    monkeypatch.setattr(os, "environ", settings | ({"GLOO_SOCKET_IFNAME": given} if given else {}))
    team.face_first_rank()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == chosen
