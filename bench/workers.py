"""Weight sync, the driver, and the embedded sampler beside vLLM.

    python -m bench.workers [sync] [driver] [sampler] [--model MODEL]

It uses a vLLM server on the second GPU, or else the CPU environment of `make test-vllm`.
"""

import argparse
import asyncio
import json
import multiprocessing
import socket
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from aiohttp import web

from bench import timing
from ngu import Config, hardware
from ngu.engine import load_engine
from ngu.model.card import read_card
from ngu.rollout import Round, Sample, Sampling, derive_seed
from ngu.run.inputs import Objects
from ngu.run.startup import open_run
from ngu.train import Loop
from ngu.workers.channel import Channel
from ngu.workers.client import Client
from ngu.workers.export import exported
from ngu.workers.servers import Worker
from ngu.workers.sync import Sync
from tests.scripted import lines
from tests.workers import scripted
from tests.workers.servers import DEVICE, ON_GPUS, Server

PAIRS = 10
SETTINGS = Sampling(1.0), frozenset(), "bench-"
WORKERS, SAMPLES, LENGTH = 64, 4, 1000
ROUNDS, PROMPT, NEW = (64, 250, 250) if ON_GPUS else (16, 42, 32)


timed = partial(timing.seconds, device=torch.device("cpu"))  # by the host's clock, on a GPU too


def receive_bare(address: tuple[str, int], size: int) -> None:
    device = torch.device("cuda:1" if ON_GPUS else "cpu")
    channel, buffer = (
        Channel(address, 1, 2, device, 600),
        torch.zeros(size, dtype=torch.uint8).to(device),
    )
    for _ in range(PAIRS + 1):
        channel._broadcast(buffer).wait(channel.timeout)


def sync(config: Config, engine: Any, worker: Worker, run: Any) -> dict[str, Any]:
    """From pause to resume, beside one broadcast of as many bytes to a process that drops them."""
    model = engine.learner.weights.whole
    device, size = model.head.weight.device, sum(t.nbytes for _, t in exported(model))
    listener = socket.create_server(("127.0.0.1", 0))
    address, buffer = listener.getsockname(), torch.ones(size, dtype=torch.uint8, device=device)
    multiprocessing.get_context("spawn").Process(target=receive_bare, args=(address, size)).start()
    bare = Channel(address, 0, 2, device, 600, listener)
    sender, syncs, first_tokens, bares = Sync(config, model), [], [], []

    def send() -> None:
        assert not run(sender.send([worker], "bench-0"))
        worker.serving = True

    def ours() -> float:
        syncs.append(timed(send))
        request = worker.client.generate(Round(0, 0, [1], [Sample(0)]), 1, *SETTINGS)
        first_tokens.append(syncs[-1] + timed(lambda: run(request)))
        return syncs[-1]

    def peer() -> float:
        bares.append(timed(lambda: bare._broadcast(buffer).wait(bare.timeout)))
        return bares[-1]

    ours(), peer()
    ratios = timing.paired(ours, peer, PAIRS)
    return {
        "bytes": size,
        "times_bare_broadcast": timing.spread([1 / ratio for ratio in ratios]),
        "sync_s": timing.spread(syncs[1:]),
        "bare_s": timing.spread(bares[1:]),
        "pause_to_first_token_s": timing.spread(first_tokens[1:]),
    }


def sampler(config: Config, engine: Any, worker: Worker, run: Any) -> dict[str, Any]:
    """Rounds of the same size on each, prefill included."""
    with closing(Sync(config, engine.learner.weights.whole)) as sender:
        assert not run(sender.send([worker], "bench-0"))
    rng, times = np.random.default_rng(0), []

    def rounds() -> list[Round]:
        prompts = rng.integers(10, 500, (ROUNDS, PROMPT)).tolist()
        return [
            Round(chain, 0, prompt, [Sample(derive_seed(chain, i)) for i in range(SAMPLES)])
            for chain, prompt in enumerate(prompts)
        ]

    def per_token(made: list[Round], work: timing.Work) -> float:
        return timed(work) / sum(len(sample.tokens) for r in made for sample in r.samples)

    def ours() -> float:
        waiting = list(made := rounds())

        def drain() -> None:
            while waiting or engine.sampler.rounds:
                engine.sampler.turn(lambda: waiting.pop() if waiting else None)

        times.append(per_token(made, drain))
        return times[-1]

    def peer() -> float:
        async def drain() -> None:
            await asyncio.gather(*(generate(r, NEW, *SETTINGS) for r in made))

        made, generate = rounds(), worker.client.generate
        return per_token(made, lambda: run(drain()))

    if not ON_GPUS:
        torch.set_num_threads(1)  # as vLLM has
    ours(), peer()
    return {
        "speedup_vs_vllm": timing.spread(timing.paired(ours, peer, 3)),
        "tokens_per_s": timing.spread([1 / time_s for time_s in times[1:]]),
    }


def serve_at_once(listeners: list[socket.socket], _: None) -> None:
    """Workers that answer at once, with responses in vLLM's own format."""
    tokens = np.random.default_rng(0).integers(100, 40_000, LENGTH).tolist()
    content = [{"token_id": t, "logprob": -t / 7919, "rank": 1, "top_logprobs": []} for t in tokens]
    choice = {"finish_reason": "length", "token_ids": tokens, "logprobs": {"content": content}}
    choice["weight_versions"] = [{"version": "LABEL", "start": 0, "end": LENGTH}]
    choices = [choice | {"index": index} for index in range(SAMPLES)]
    template, bodies = json.dumps({"choices": choices}, separators=(",", ":")), {}
    others = json.dumps({"is_paused": False, "data": [{"max_model_len": 1 << 20}]})

    async def answer(request: web.Request) -> web.Response:
        body = await request.read()
        if request.path == "/inference/v1/generate":
            return web.Response(body=bodies[max(bodies)])
        if request.path == "/metrics":
            return web.Response(text=f"vllm:generation_tokens_total {time.time()}")
        if request.path == "/finish_weight_update":
            label = json.loads(body)["weight_version"]
            if (version := int(label.rpartition("-")[2])) not in bodies:
                bodies[version] = template.replace("LABEL", label).encode()
        return web.Response(text=others)

    app = web.Application()
    app.router.add_route("*", "/{route:.*}", answer)
    web.run_app(app, sock=listeners, print=None, access_log=None)


def first_is_right(completions: list[str]) -> list[float]:
    return [1.0, *[0.0] * (len(completions) - 1)]


def drive(sampler: Any, outstanding: int) -> float:
    """Tokens a second, when each finished round is replaced at once."""
    total, done, tokens, started = 4 * outstanding, 0, 0, time.perf_counter()
    rounds = (Round(i, 0, [1] * 100, [Sample(i) for _ in range(SAMPLES)]) for i in range(total))

    def source() -> Round | None:
        return next(rounds, None) if len(sampler.lane.pulled) < outstanding else None

    while done < total:
        for round_ in sampler.turn(source):
            done, tokens = done + 1, tokens + sum(len(s.tokens) for s in round_.samples)
    return tokens / (time.perf_counter() - started)


def driver(model: str, folder: Path) -> dict[str, Any]:
    """The driver alone; then the whole loop but for the learner: text, rewards, chains and logs."""
    rows = [{"prompt": f"Question {i}: " * 20} for i in range(9999)]
    sizes = {"prompts_per_batch": 512, "max_new_tokens": LENGTH, "steps": 11, "eval_every": 0}
    with scripted.servers(WORKERS, None, serve_at_once) as urls, scripted.weightless():
        config = Config(model, out=str(folder / "run"), sampler="vllm", vllm_urls=urls, **sizes)
        with open_run(config, Objects(rows, first_is_right, None)) as run:
            with run.sampler.aside(Sampling(1.0)):
                alone = [drive(run.sampler, config.prompts_per_batch) for _ in range(5)]
            Loop(run).train()
    steps = lines(folder / "run", "metrics")
    tokens, wall_s = (steps[-1][key] - steps[0][key] for key in ("sampled_tokens", "wall_s"))
    return {"tokens_per_s": timing.spread(alone), "loop_tokens_per_s": round(tokens / wall_s)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["driver", "sync", "sampler"])
    parser.add_argument("--model", default=Config.model)
    parser.add_argument("--results", type=Path, default=timing.RESULTS / "workers.json")
    args = parser.parse_args()

    def report(name: str, result: dict[str, Any]) -> None:
        print(name, result, flush=True)
        timing.save(args.results, name, result)

    with tempfile.TemporaryDirectory() as folder:
        if "driver" in args.parts:
            report("driver", driver(args.model, Path(folder)))
        if not (parts := [part for part in (sync, sampler) if part.__name__ in args.parts]):
            return
        config = Config(args.model, device=DEVICE, prompts_per_batch=ROUNDS, max_new_tokens=NEW)
        dtype = str(hardware.choose(config)[1]).removeprefix("torch.")
        server = Server(args.model, Path(folder, "log"), dtype)
        with closing(server), asyncio.Runner() as loop:
            server.start()
            engine = load_engine(config, read_card(args.model), PROMPT, None)
            server.wait()
            worker = Worker(0, Client(server.url, 600))
            for part in parts:
                report(part.__name__, part(config, engine, worker, loop.run))
            loop.run(worker.client.close())


if __name__ == "__main__":
    main()
