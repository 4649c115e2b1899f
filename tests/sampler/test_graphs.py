"""What a CUDA graph needs, as far as a CPU can tell."""

import warnings
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

from ngu import Config
from ngu.model.load import load_policy
from ngu.rollout import Sampling
from ngu.sampler.graphs import Graphs
from ngu.sampler.runner import Runner
from ngu.sampler.steps import Geometry


@pytest.fixture
def graphs(monkeypatch):
    """torch's own `torch.cuda.graph` runs. What it asks of the driver is a stand-in."""
    graph = MagicMock(return_value=MagicMock(spec=torch.cuda.CUDAGraph))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 1))
    monkeypatch.setattr(torch._C, "_host_emptyCache", MagicMock(), raising=False)
    streams = ("Stream", "stream", "current_stream", "synchronize")
    for name in (*streams, "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    return Graphs(torch.device("cuda"))


def test_a_shape_is_run_and_captured_once_then_replayed(graphs):
    function = MagicMock()
    for _ in range(4):
        graphs.run(8, function)
    assert function.call_count == 2 and graphs.graphs[8].replay.call_count == 3


def test_a_model_that_synchronises_is_never_captured(graphs):
    function = MagicMock(
        side_effect=lambda: warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
    )
    graphs.run(8, function)
    assert function.call_count == 1 and not (graphs.enabled or graphs.graphs)


def test_a_capture_that_fails_is_ended_and_not_kept(graphs):
    with pytest.raises(torch.OutOfMemoryError):
        graphs.run(8, MagicMock(side_effect=[None, torch.OutOfMemoryError()]))
    torch.cuda.CUDAGraph().capture_end.assert_called_once()
    assert not graphs.graphs


class Crossings(TorchDispatchMode):
    """Notes the ops that would move values between a GPU and the host."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.__name__.startswith("index."):  # only a mask makes its shape depend on values
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
        if reads or op is torch.ops.aten.lift_fresh.default:
            self.ops.append(op)
        return op(*args, **kwargs or {})


def crossings(model, monkeypatch):
    """In a prefill step and a top-p decode step, with Triton's launches left out."""
    shape = model.shape
    cache = torch.zeros(shape.layers, 2 * shape.kv_heads, 64, shape.head_size)
    runner = Runner(model, cache, Geometry(16, 8, 64, bucketed=True), 1.0, 8, (32, 32))
    runner.sampling, seen = Sampling(0.7, top_p=0.9), Crossings()
    with monkeypatch.context() as patch, seen:
        patch.setattr("ngu.kernels.dispatch.runs_triton", lambda tensor: True)
        patch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *args, **kwargs: None)
        for name in ("tolist", "numpy", "cpu"):  # on a CPU these reach no op
            patch.setattr(torch.Tensor, name, None)
        for decoding in (False, True):
            runner._forward(8, decoding)
    return seen.ops


@pytest.mark.parametrize("lora_rank", [0, 2], ids=["fused", "general"])
def test_a_step_moves_nothing_between_host_and_device(tiny_folder, lora_rank, monkeypatch):
    config = Config(model=tiny_folder, lora_rank=lora_rank)
    model = load_policy(config, None, torch.float32, torch.device("cpu"), 64)
    assert crossings(model, monkeypatch) == []
