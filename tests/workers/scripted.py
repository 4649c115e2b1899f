"""Servers that speak vLLM's protocol and take time as a GPU would, and a learner that sleeps.

Everything between them is real: the driver, the fleet, rewards, the loop and the logs.
"""

import asyncio
import json
import multiprocessing
import random
import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

from aiohttp import web

RIGHT, WRONG = 3, 2  # the tiny tokenizer's 1 and 0


@dataclass(frozen=True)
class Script:
    decode_s: float = 0.01
    sequence_s: float = 0.00025
    median: int = 40  # tokens; lengths are log-normal
    spread: float = 1.0
    rates: tuple = (0.0, 0.05, 0.3, 0.7, 0.95)
    slow_every: int = 0  # one worker in so many takes twice as long


class Engine:
    """One worker. Each step draws a token for every sequence, and new ones join between steps."""

    def __init__(self, script, slowness):
        self.script, self.slowness = script, slowness
        self.left, self.label, self.tokens = {}, "", 0
        self.resumed, self.wanted = asyncio.Event(), asyncio.Event()

    async def decode(self):
        due_s = time.monotonic()
        while True:
            if not (self.left and self.resumed.is_set()):
                await self.wanted.wait()
                await self.resumed.wait()
                due_s = time.monotonic()
            batch = list(self.left)
            due_s += self.slowness * (self.script.decode_s + self.script.sequence_s * len(batch))
            await asyncio.sleep(due_s - time.monotonic())
            self.tokens += len(batch)
            for sequence in batch:
                self.left[sequence] -= 1
                if not self.left[sequence]:
                    del self.left[sequence]
                    sequence.set()
            if not self.left:
                self.wanted.clear()

    async def generate(self, body):
        asked, script = body["sampling_params"], self.script
        rate = random.Random(str(body["token_ids"])).choice(script.rates)
        rng, label = random.Random(asked["seed"]), self.label
        draws = [script.median * rng.lognormvariate(0, script.spread) for _ in range(asked["n"])]
        lengths = [min(max(round(draw), 1), asked["max_tokens"]) for draw in draws]
        sequences = {asyncio.Event(): length for length in lengths}
        self.left |= sequences
        self.wanted.set()
        for sequence in sequences:
            await sequence.wait()
        choices = [
            {
                "index": index,
                "finish_reason": "stop",
                "token_ids": [RIGHT if rng.random() < rate else WRONG] * length,
                "logprobs": {"content": [{"logprob": -1.0}] * length},
                "weight_versions": [{"version": label}],
            }
            for index, length in enumerate(lengths)
        ]
        return json.dumps({"choices": choices})

    async def answer(self, request):
        body = json.loads(await request.read() or "{}")
        if request.path == "/inference/v1/generate":
            return web.Response(text=await self.generate(body))
        if request.path == "/metrics":
            return web.Response(text=f"vllm:generation_tokens_total {self.tokens}")
        if request.path == "/pause":
            self.resumed.clear()
        elif request.path == "/resume":
            self.resumed.set()
        self.label = body.get("weight_version", self.label)
        return web.json_response({"is_paused": False, "data": [{"max_model_len": 1 << 20}]})


def serve(listeners, script):
    async def main():
        engines = []
        for number, listener in enumerate(listeners, 1):
            is_slow = script.slow_every and number % script.slow_every == 0
            engines.append(engine := Engine(script, 2 if is_slow else 1))
            await (runner := web.ServerRunner(web.Server(engine.answer, access_log=None))).setup()
            await web.SockSite(runner, listener).start()
        await asyncio.gather(*(engine.decode() for engine in engines))

    asyncio.run(main())


@contextmanager
def servers(count, script, target=serve):
    """Their URLs. One process holds them all."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    process = multiprocessing.get_context("spawn").Process(target=target, args=(listeners, script))
    process.start()
    try:
        yield [f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    finally:
        process.kill()
        process.join()
        for listener in listeners:
            listener.close()


@contextmanager
def weightless(step_s=0.0, trained_token_s=0.0, sync_s=0.0):
    """Runs inside this have no model to load, train or send."""
    import torch

    from ngu.workers.sync import Sync

    def step(groups):
        tokens = sum(len(m.sample.tokens) for item in groups for m in item.group.members)
        time.sleep(step_s + trained_token_s * tokens)
        return {"grad_norm": 1.0}

    async def succeed(*_):
        return {}

    async def send(*_):
        return await asyncio.sleep(sync_s, {})

    whole = SimpleNamespace(head=SimpleNamespace(weight=torch.zeros(1)))
    learner = SimpleNamespace(weights=SimpleNamespace(whole=whole), step=step, save=lambda _: None)
    with (
        patch("ngu.engine.load_engine", lambda *_: SimpleNamespace(sampler=None, learner=learner)),
        patch("ngu.workers.sync.exported", lambda model: []),
        patch("ngu.workers.fleet.logp_gap", lambda *_: 0.0),
        patch.multiple(Sync, _join=succeed, _update=send),
    ):
        yield


def starts_with_one(completions):
    return [float(text.startswith("1")) for text in completions]
