"""Keep workers in service: bring them up, send them weights, and notice when they fail.

    starting -> reachable -> (sync, log-prob check) -> serving -> (a failure) -> starting

Everything here runs on the driver's event loop.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from ngu.config import Config
from ngu.errors import NguError
from ngu.learner.learner import logp_gap
from ngu.model.base import Model
from ngu.model.card import Card
from ngu.rollout import EVALUATION_ROUND, Round, Sample, Sampling
from ngu.workers.client import Client, WorkerError
from ngu.workers.servers import Worker, read_roster
from ngu.workers.sync import Sync

log = logging.getLogger(__name__)

WATCH_S = 1.0
START_S = 1800  # a server may have to download and compile a model
MOST_STARTS = 4
TOLERANCE = {torch.float32: 5e-3, torch.bfloat16: 0.15}  # of the mean log-prob gap
PROBE_TOKENS = 16

Report = Callable[..., None]


class Fleet:
    def __init__(self, config: Config, card: Card, workers: list[Worker], model: Model) -> None:
        self.config, self.card, self.workers = config, card, workers
        self.sync = Sync(config, model)
        self.label = f"ngu-{secrets.token_hex(4)}-"  # then the version
        self.syncing, self.longest, self.version = False, 0, 0
        self._report: Report = lambda *_, **__: None

    @contextmanager
    def reporting_to(self, report: Report) -> Iterator[None]:
        """Tell of each worker that is in service, and then of each that enters or leaves it."""
        silent, self._report = self._report, report
        for worker in self.workers:
            if worker.serving:
                report("join", time.monotonic(), worker=worker.number)
        try:
            yield
        finally:
            self._report = silent

    async def start(self, version: int, longest: int) -> None:
        self.longest = longest
        log.info(f"Waiting for {len(self.workers)} vLLM worker{'s' * (len(self.workers) > 1)}.")
        await asyncio.gather(*map(self._wait_for, self.workers))
        await self.publish(version)
        is_served = any(worker.serving for worker in self.workers)
        for worker in self.workers:
            if not (worker.serving or (worker.listed and is_served)):
                raise NguError(f"{worker} cannot serve: {worker.cause}")

    async def publish(self, version: int) -> None:
        """Sync all that answer. A failure here only takes a worker out of service."""
        workers = [worker for worker in self.workers if worker.reachable]
        self.syncing, self.version = True, version
        failures = await self.sync.send(workers, f"{self.label}{version}")
        for worker in workers:
            worker.progress_s = time.monotonic()
            if worker in failures:
                self.drop(worker, failures[worker])
            elif worker.reachable and not worker.serving:
                await self._admit(worker)
        self.syncing = False

    def generate(
        self, worker: Worker, round_: Round, most: int, sampling: Sampling
    ) -> Awaitable[None]:
        limit = min(most, self.card.context - len(round_.prompt))
        return worker.client.generate(round_, limit, sampling, self.card.stop_tokens, self.label)

    def drop(self, worker: Worker, cause: str) -> None:
        """Cancelling its tasks gives their rounds back."""
        if not worker.reachable:
            return
        if worker.serving:
            log.warning(f"{worker} is out of service: {cause}")
            with suppress(OSError):  # the loop meets a full disk too, and can stop in good order
                self._report("leave", time.monotonic(), worker=worker.number)
        else:
            self._excuse(worker, cause)
        worker.refusals = 0 if worker.serving else worker.refusals + 1
        worker.serving, worker.reachable, worker.cause = False, False, cause
        for task in worker.tasks:
            task.cancel()
        if worker.server:
            worker.server.process.kill()  # it may be hung, and `watch` starts it again

    async def watch(self) -> None:
        """Watch each worker, and the roster for new ones. They join at the next sync."""
        watches, complaint = list[asyncio.Task[None]](), ""
        while True:
            watches += [asyncio.create_task(self._watch(w)) for w in self.workers[len(watches) :]]
            for failed in (await asyncio.wait(watches, timeout=WATCH_S))[0]:
                failed.result()
            try:
                self._follow(read_roster(self.config))
            except NguError as error:
                if complaint != str(error):
                    complaint = str(error)
                    log.warning(f"The workers stay as they are: {complaint}")

    def _follow(self, urls: list[str]) -> None:
        """A worker stays until another can take over, as when an editor has emptied the file."""
        known = {worker.client.address: worker for worker in self.workers if worker.listed}
        unwanted = [worker for url, worker in known.items() if url not in urls]
        is_covered = any(worker.serving and worker not in unwanted for worker in self.workers)
        for worker in known.values():
            worker.leaving = worker in unwanted and (is_covered or not worker.serving)
        for url in urls:
            if url not in known:
                client = Client(url, self.config.worker_timeout_s)
                self.workers.append(Worker(len(self.workers), client, listed=True))

    async def _watch(self, worker: Worker) -> None:
        count = 0.0
        while True:
            await asyncio.sleep(WATCH_S)
            if worker.leaving and not worker.tasks:
                if not self.syncing:
                    self.drop(worker, "it is off the roster")
            elif not worker.reachable:
                if (server := worker.server) and not server.process.alive:
                    server.close()
                    if server.starts < MOST_STARTS:
                        server.start()
                elif worker.refusals and not server:  # each try holds the others up
                    await asyncio.sleep(self.config.worker_timeout_s * 2**worker.refusals)
                if error := await self._knock(worker):
                    self._excuse(worker, error)
            elif worker.serving and not self.syncing:
                try:
                    before, count = count, await worker.client.progress()
                    if count != before or not worker.tasks:
                        worker.progress_s = time.monotonic()
                    if time.monotonic() - worker.progress_s > self.config.worker_timeout_s:
                        raise WorkerError(f"no token in {self.config.worker_timeout_s:g} s")
                except WorkerError as error:
                    if not self.syncing:  # which may have held it up, and will judge it
                        self.drop(worker, str(error))

    def _excuse(self, worker: Worker, cause: str) -> None:
        """Nothing else would tell whoever listed it that it has not joined."""
        if worker.listed and not worker.leaving and cause != worker.cause:
            log.warning(f"{worker} cannot join yet: {cause}")
            worker.cause = cause

    async def _knock(self, worker: Worker) -> str | None:
        """Returns what is wrong. Unlike /health, this route needs an answer from the engine."""
        try:
            await worker.client.get("/is_paused", "is_paused")
        except WorkerError as error:
            return str(error)
        worker.reachable = True
        return None

    async def _wait_for(self, worker: Worker) -> None:
        server = worker.server
        deadline = time.monotonic() + (START_S if server else self.config.worker_timeout_s)
        while error := await self._knock(worker):
            if server and not server.process.alive:
                raise NguError(f"{worker} ended with {server.close()}. {server.last_words()}")
            if "answered 404" in error:
                raise NguError(f"{worker} has no control routes: set VLLM_SERVER_DEV_MODE=1 for it")
            if time.monotonic() > deadline and worker.listed:  # it may yet come
                return self._excuse(worker, error)
            if time.monotonic() > deadline:
                raise NguError(f"{worker} does not answer: {error}")
            await asyncio.sleep(0.2)

    async def _admit(self, worker: Worker) -> None:
        """Raw log-probs, a leaked top-k or a weight that did not load would all show as a gap."""
        prompt = self.card.tokenizer.encode("1 + 1 =")[: max(self.longest // 2, 1)]
        most = max(self.config.samples_per_round, min(self.config.eval_samples, EVALUATION_ROUND))
        probe = Round(0, 0, prompt, [Sample(0) for _ in range(most)])
        tokens = min(PROBE_TOKENS, self.longest - len(prompt))
        try:
            context = (await worker.client.get("/v1/models", "data"))[0]["max_model_len"]
            if context < self.longest:
                raise WorkerError(f"this run needs --max-model-len {self.longest}, not {context}")
            await worker.client.progress()
            async with asyncio.timeout(self.config.worker_timeout_s):
                await self.generate(worker, probe, tokens, Sampling(self.config.temperature))
        except (WorkerError, TimeoutError) as error:
            return self.drop(worker, str(error) or "it generates nothing")
        gap = await asyncio.to_thread(logp_gap, self.sync.model, probe, self.config.temperature)
        if not gap <= TOLERANCE[self.sync.model.head.weight.dtype]:
            advice = "It needs the same model and dtype, and --logprobs-mode processed_logprobs"
            return self.drop(worker, f"its log-probs are {gap:.2g} from the learner's. {advice}")
        log.info(f"{worker} is serving. Its log-probs are {gap:.1g} from the learner's.")
        worker.serving, worker.progress_s = worker.reachable, time.monotonic()
        with suppress(OSError):
            self._report("join", time.monotonic(), worker=worker.number)
