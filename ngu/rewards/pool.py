"""Reward workers that share one queue of rounds. A thread tends each: feeds, times, replaces it."""

import contextlib
import logging
import math
import pickle
import queue
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ngu.errors import NguError
from ngu.rewards import worker
from ngu.rewards.child import Child
from ngu.rewards.forms import Form
from ngu.rewards.rounds import Scores, Submission

# Quick rounds travel in batches of about this much work, since every message makes a thread here
# take the GIL from the sampler. Slow ones travel alone, and so spread over the workers.
_BATCH_S = 0.01
_MAX_BATCH = 128
_SLOW_LOAD_S = 20  # loading has no limit, since a judge may take minutes

log = logging.getLogger(__name__)


@dataclass
class _Job:
    build: Callable[[], Submission]
    count: int
    future: Future[Scores]
    deaths: int = 0


class _Lost(Exception):
    """The worker died, or ran past its deadline."""

    def __init__(self, overdue: bool) -> None:
        self.overdue = overdue


class Pool:
    def __init__(self, rubric: worker.Rubric, size: int) -> None:
        self.rubric = rubric
        self.jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self.loaded: Future[tuple[list[Form], list[str]]] = Future()  # from the first worker
        self.lock = threading.Lock()  # no worker starts and no job enters once `closed` is set
        self.closed = False
        self._tenders = [_Tender(self, first=index == 0) for index in range(size)]
        for tender in self._tenders:
            tender.start()

    def submit(self, build: Callable[[], Submission], count: int) -> Future[Scores]:
        job = _Job(build, count, Future())
        with self.lock:
            if self.closed:
                raise RuntimeError("the scorer is closed")
            self.jobs.put(job)
        return job.future

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for tender in self._tenders:
                self.jobs.put(None)
                if tender.child:
                    tender.child.kill()
        for tender in self._tenders:
            tender.join()


class _Tender(threading.Thread):
    def __init__(self, pool: Pool, first: bool) -> None:
        super().__init__(name="ngu-reward", daemon=True)
        self.pool, self.first = pool, first
        self.child: Child | None = None
        self.batch_size = 1
        try:
            self.status_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            # Written out, since touching a mapped hole on a full disk is a bus error.
            self.status_file.write(bytes(worker.Status()))
        except OSError as error:
            raise NguError(f"cannot make a temporary file: {error}. Set TMPDIR") from error

    def run(self) -> None:
        with self.status_file:
            self.status = worker.Status.in_file(self.status_file.fileno())
            try:
                loaded = self._start_worker()
                if self.first:
                    self.pool.loaded.set_result(loaded)
            except Exception as error:  # the others meet it again with their first round
                if self.first:
                    self.pool.loaded.set_exception(error)
            while jobs := self._take():
                jobs = [job for job in jobs if job.future.set_running_or_notify_cancel()]
                try:
                    self._score(jobs)
                except Exception as error:
                    for job in jobs:
                        if not job.future.done():
                            job.future.set_exception(error)
            self._stop_worker()

    def _take(self) -> list[_Job]:
        """The next batch, which is empty once the pool is closed and drained."""
        jobs: list[_Job] = []
        with contextlib.suppress(queue.Empty):
            while len(jobs) < self.batch_size:
                if (job := self.pool.jobs.get(block=not jobs)) is None:
                    self.pool.jobs.put(None)
                    break
                jobs.append(job)
        return jobs

    def _score(self, jobs: list[_Job]) -> None:
        if not jobs:
            return
        if self.child is None or not self.child.alive:
            self._start_worker()
        try:
            outcomes, worked_s, waited_s = self._ask([job.build() for job in jobs])
        except _Lost as lost:
            self._recover(jobs, lost.overdue)
            return
        # Async calls overlap, so a batch may hold as much more work as they spend waiting.
        fitting = len(jobs) * (_BATCH_S + waited_s) / max(worked_s, 1e-6)
        self.batch_size = max(1, min(int(fitting), _MAX_BATCH))
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, NguError):
                job.future.set_exception(outcome)
            else:
                job.future.set_result(outcome)

    def _recover(self, jobs: list[_Job], overdue: bool) -> None:
        """Void the round that lost the worker, if it is past retrying, and score the rest anew."""
        ending = self._stop_worker()
        self.batch_size = 1
        place = 0 if len(jobs) == 1 else self.status.round
        if place >= 0:
            job = jobs[place]
            job.deaths += 1
            if overdue or job.deaths == worker.ATTEMPTS:
                name = self.pool.loaded.result()[0][self.status.function].name
                died = f"killed its worker ({ending})"
                fault = worker.overdue(self.pool.rubric.timeout_s) if overdue else died
                job.future.set_result(Scores([None] * job.count, f"the reward {name} {fault}"))
        for job in jobs:
            if not job.future.done():
                self._score([job])

    def _ask(self, message: Any) -> Any:
        assert self.child
        connection = self.child.connection
        self.status.deadline, self.status.round = math.inf, -1
        data = pickle.dumps(message)
        try:
            connection.send_bytes(data)
            while not connection.poll(min(0.25, self.pool.rubric.timeout_s / 4)):
                # A process that the worker forked can hold the connection open after its death.
                if not self.child.alive or time.monotonic() > self.status.deadline:
                    raise _Lost(overdue=self.child.alive)
            return connection.recv()
        except (EOFError, OSError):
            raise _Lost(overdue=False) from None

    def _start_worker(self) -> tuple[list[Form], list[str]]:
        fd, names = self.status_file.fileno(), ", ".join(map(str, self.pool.rubric.sources))
        slow = (
            f"Still loading {names} after {_SLOW_LOAD_S} s. Does importing it wait for something?"
        )
        for _ in range(worker.ATTEMPTS):
            self._stop_worker()
            with self.pool.lock:
                if self.pool.closed:
                    raise RuntimeError("the scorer was closed before this round was scored")
                self.child = Child(worker.serve, fd)
            notice = threading.Timer(_SLOW_LOAD_S, log.warning, [slow])
            if self.first or self.pool.loaded.done():  # at the start, one speaks for all
                notice.start()
            try:
                loaded = self._ask((self.pool.rubric, fd))
            except _Lost:
                continue
            finally:
                notice.cancel()
            if isinstance(loaded, NguError):
                self._stop_worker()
                raise loaded
            return loaded
        raise NguError(f"a reward worker died while loading {names} ({self._stop_worker()})")

    def _stop_worker(self) -> str | None:
        with self.pool.lock:
            child, self.child = self.child, None
        return child.close() if child else None
