"""Both ends of weight sync: a broadcast group, and tensors packed into a few flat buffers.

The group stands outside torch's default one, which the learner and vLLM each have for themselves.
"""

import math
import os
import socket
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

BUCKET_BYTES = {"cpu": 32 << 20, "cuda": 512 << 20}  # a larger tensor gets a bucket to itself
ALIGNMENT = 256
# Otherwise NCCL's watchdog waits a minute when a peer is lost, and then ends this whole process.
SURVIVE = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}

Entry = tuple[str, str, list[int]]  # a tensor's name, dtype and shape
Layout = list[list[Entry]]  # the tensors of each bucket


def plan(tensors: Iterable[tuple[str, Tensor]]) -> Layout:
    layout: Layout = []
    room = 0
    for name, tensor in tensors:
        entry = (name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
        if _size(entry) > room:
            layout.append([])
            room = BUCKET_BYTES[tensor.device.type]
        layout[-1].append(entry)
        room -= _size(entry)
    return layout


def nccl_version(device: torch.device) -> str:
    """Empty on a CPU, where gloo does the work."""
    return ".".join(map(str, torch.cuda.nccl.version())) if device.type == "cuda" else ""


class Channel:
    """Rank 0 sends. No call waits longer than `timeout_s` for a peer."""

    def __init__(
        self,
        address: tuple[str, int],
        rank: int,
        size: int,
        device: torch.device,
        timeout_s: float,
        listener: socket.socket | None = None,  # rank 0's, already bound to `address`
    ) -> None:
        self.device, self.timeout = device, timedelta(seconds=timeout_s)
        self._buffers: deque[Tensor] = deque()
        descriptor = listener.detach() if listener else None
        store = dist.TCPStore(*address, size, not rank, self.timeout, master_listen_fd=descriptor)
        backend: Any = dist.ProcessGroupNCCL if device.type == "cuda" else dist.ProcessGroupGloo
        options = backend.Options() if device.type == "cuda" else backend._Options()
        options._timeout = self.timeout
        if device.type == "cpu":
            options._devices = [backend.create_device(hostname=facing(address))]
        else:  # or making the communicator would wait for ever for a lost peer
            options.config.blocking = 0
            os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(math.ceil(timeout_s)))
        with patch.dict(os.environ, SURVIVE):
            self._group = backend(store, rank, size, options)

    def send(self, layout: Layout, tensors: Iterator[tuple[str, Tensor]]) -> None:
        """Each bucket is filled while the one before travels."""
        sending = None
        for bucket in layout:
            buffer = self._buffer(layout, bucket)
            for (_, view), (_, tensor) in zip(_views(bucket, buffer), tensors, strict=False):
                view.copy_(tensor)
            if sending:
                sending.wait(self.timeout)
            sending = self._broadcast(buffer)
        assert sending
        sending.wait(self.timeout)

    def receive(self, layout: Layout, reuse: bool) -> Iterator[tuple[str, Tensor]]:
        """With `reuse`, a tensor is valid only until the next is asked for."""
        arrived: list[tuple[str, Tensor]] = []
        for bucket in layout:
            buffer = self._buffer(layout, bucket) if reuse else self._empty(sum(map(_size, bucket)))
            arriving = self._broadcast(buffer)
            yield from arrived
            arriving.wait(self.timeout)
            arrived = list(_views(bucket, buffer))
        yield from arrived

    def close(self) -> None:
        """Peers that still wait for this end then fail."""
        self._group.abort()
        del self._group
        self._buffers.clear()

    def _broadcast(self, buffer: Tensor) -> Any:
        return self._group.broadcast([buffer], dist.BroadcastOptions())

    def _buffer(self, layout: Layout, bucket: list[Entry]) -> Tensor:
        """Two take turns."""
        if len(self._buffers) < 2:
            self._buffers.appendleft(self._empty(max(sum(map(_size, each)) for each in layout)))
        self._buffers.rotate(-1)
        return self._buffers[-1][: sum(map(_size, bucket))]

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)


def _size(entry: Entry) -> int:
    _, dtype, shape = entry
    return -(-math.prod(shape) * getattr(torch, dtype).itemsize // ALIGNMENT) * ALIGNMENT


def _views(bucket: list[Entry], buffer: Tensor) -> Iterator[tuple[str, Tensor]]:
    for (name, dtype, shape), span in zip(bucket, buffer.split([*map(_size, bucket)]), strict=True):
        yield name, span.view(getattr(torch, dtype))[: math.prod(shape)].view(shape)


def facing(address: tuple[str, int]) -> str:
    """Our own address on the way to that one. Connecting a datagram socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
