"""The parts of weight sync that need no vLLM."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from ngu.config import Config
from ngu.errors import NguError
from ngu.model.load import load_policy
from ngu.workers import channel
from ngu.workers.export import exported
from ngu.workers.servers import _choose_gpus, start_workers
from tests import tiny

CPU = torch.device("cpu")


@pytest.mark.parametrize("reuse", [True, False])
def test_tensors_of_any_size_and_dtype_arrive_through_buckets(monkeypatch, reuse):
    monkeypatch.setitem(channel.BUCKET_BYTES, "cpu", 2048)
    torch.manual_seed(0)
    sent = {str(size): torch.randn(size, 3).T for size in (1, 100, 5000, 7, 160, 170, 33)}
    sent |= {"half": torch.randn(5).bfloat16(), "count": torch.tensor(3)}
    layout, listener = channel.plan(sent.items()), socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    assert 3 < len(layout) < len(sent)

    def receive(rank):
        end = channel.Channel(address, rank, 3, CPU, 20)
        return [{n: t.clone() if reuse else t for n, t in end.receive(layout, reuse)} for _ in "ab"]

    with ThreadPoolExecutor() as pool:
        received = pool.map(receive, (1, 2))
        sender = channel.Channel(address, 0, 3, CPU, 20, listener)
        for _ in "ab":
            sender.send(layout, iter(sent.items()))
        torch.testing.assert_close(list(received), [[sent] * 2] * 2, atol=0, rtol=0)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "gpt_neox", "mixtral"])
def test_what_is_sent_is_what_a_merged_checkpoint_holds(tmp_path, kind, lora_rank):
    config = Config(model=tiny.save(tmp_path, kind), lora_rank=lora_rank)
    model = load_policy(config, None, torch.float32, CPU, 32)
    for parameter in model.parameters():
        parameter.data += 0.1 * parameter.requires_grad * torch.randn_like(parameter)
    sent = {name: tensor.clone() for name, tensor in exported(model)}
    plain = model.original.merge_and_unload() if lora_rank else model.original
    plain.save_pretrained(tmp_path / "saved")
    torch.testing.assert_close(sent, load_file(tmp_path / "saved/model.safetensors"))


def test_workers_take_the_gpus_that_the_learner_leaves(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert _choose_gpus(Config()) == [["6"], ["7"]]
    assert _choose_gpus(Config(vllm_gpus=["2,3"])) == [["6", "7"]]
    assert _choose_gpus(Config(vllm_urls=["http://localhost:1"])) == []
    for gpus in (["1"], ["4"], ["2", "2"], ["a"]):
        with pytest.raises(NguError, match="out of: 2 3"):
            _choose_gpus(Config(vllm_gpus=gpus))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "no GPU that the learner leaves"),
        ({"vllm_gpus": "0", "vllm_program": "no-such-vllm"}, "--vllm-program"),
        ({"vllm_urls": "http://node2.invalid:8000"}, "--sync-address"),
        ({"vllm_urls": ["http://localhost:1", "http://localhost:1/"]}, "twice"),
    ],
)
def test_a_bad_set_of_workers_is_refused_before_any_starts(settings, message):
    with pytest.raises(NguError, match=message), start_workers(Config(device="cpu", **settings), 9):
        pass
