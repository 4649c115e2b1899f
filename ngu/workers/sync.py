"""Send the policy to workers while their requests wait.

A worker is paused, loses its caches, gets every tensor, and resumes only once all have loaded. So
each token comes from exactly one version, and a worker whose update failed stays paused.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ngu.config import Config
from ngu.model.base import Model
from ngu.workers.channel import Channel, nccl_version, plan
from ngu.workers.client import WorkerError
from ngu.workers.export import exported
from ngu.workers.servers import Worker

PATIENCE = 3  # time-outs for a call that itself waits for peers, and then loads

Failures = dict[Worker, str]


class Sync:
    def __init__(self, config: Config, model: Model) -> None:
        self.config, self.model, self.layout = config, model, plan(exported(model))
        self.device = model.head.weight.device
        self.channel: Channel | None = None
        self.members: list[Worker] = []

    async def send(self, workers: list[Worker], label: str) -> Failures:
        """Returns the workers that did not get the weights, with the reasons."""
        failures: Failures = {}
        for _ in range(2):
            # One lost worker fails the broadcast for all. Pausing again shows which it was.
            failures |= await _each(workers, _pause)
            if not (workers := [worker for worker in workers if worker not in failures]):
                return failures
            if not await self._transfer(workers):
                break
        else:  # one that answers must be at fault
            for worker in workers:
                failures |= await self._transfer([worker])
        whole = [worker for worker in workers if worker not in failures]
        return failures | await _each(whole, lambda worker: _resume(worker, label))

    def close(self) -> None:
        if self.channel:
            self.channel.close()
        self.channel, self.members = None, []

    async def _transfer(self, workers: list[Worker]) -> Failures:
        is_same = workers == self.members and all(worker.serving for worker in workers)
        failures = {} if is_same else await self._join(workers)
        if failures := failures or await self._update(workers):
            self.close()
        return failures

    async def _join(self, workers: list[Worker]) -> Failures:
        self.close()
        sizes: dict[Worker, int] = {}

        async def prepare(worker: Worker) -> None:
            with suppress(WorkerError):  # a trainer that died may have left an update open
                await worker.client.call("/finish_weight_update", {"weight_version": "torn"})
            sizes[worker] = await worker.client.get("/get_world_size", "world_size")

        if failures := await _each(workers, prepare):
            return failures
        listener = socket.create_server((self.config.sync_address, 0))
        address, size = listener.getsockname(), 1 + sum(sizes.values())
        timeout_s = self.config.worker_timeout_s

        async def invite(worker: Worker) -> None:
            first = 1 + sum(sizes[other] for other in workers[: workers.index(worker)])
            info = {"host": address[0], "port": address[1], "first_rank": first, "size": size}
            info |= {"device": self.device.type, "timeout_s": timeout_s}
            info |= {"nccl": version} if (version := nccl_version(self.device)) else {}
            await worker.client.call("/init_weight_transfer_engine", {"init_info": info}, PATIENCE)

        def host() -> None:
            self.channel = Channel(address, 0, size, self.device, timeout_s, listener)

        self.members = workers
        return await self._together(workers, invite, host)

    async def _update(self, workers: list[Worker]) -> Failures:
        body = {"update_info": {"layout": self.layout}}

        async def begin(worker: Worker) -> None:
            await worker.client.call("/start_weight_update", {})

        async def receive(worker: Worker) -> None:
            await worker.client.call("/update_weights", body, PATIENCE)

        def broadcast() -> None:
            assert self.channel
            self.channel.send(self.layout, exported(self.model))

        return await _each(workers, begin) or await self._together(workers, receive, broadcast)

    async def _together(
        self,
        workers: list[Worker],
        theirs: Callable[[Worker], Awaitable[None]],
        ours: Callable[[], None],
    ) -> Failures:
        """Their calls block until we have done our part, and ours until they have."""
        calls = asyncio.create_task(_each(workers, theirs))
        try:
            await asyncio.to_thread(ours)
        except RuntimeError as error:  # how torch reports a lost peer
            reason = f"the broadcast failed: {str(error).splitlines()[0]}"
        else:
            return await calls
        self.close()  # which frees those that wait for us
        return await calls or dict.fromkeys(workers, reason)


async def _pause(worker: Worker) -> None:
    await worker.client.call("/pause?mode=keep&clear_cache=true", {})


async def _resume(worker: Worker, label: str) -> None:
    await worker.client.call("/finish_weight_update", {"weight_version": label})
    await worker.client.call("/resume", {})


async def _each(workers: list[Worker], action: Callable[[Worker], Awaitable[None]]) -> Failures:
    failures = {}

    async def attempt(worker: Worker) -> None:
        try:
            await action(worker)
        except WorkerError as error:
            failures[worker] = str(error)

    await asyncio.gather(*map(attempt, workers))
    return failures
