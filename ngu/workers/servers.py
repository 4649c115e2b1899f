"""Which workers a run has, and the `vllm serve` processes of those that it starts itself."""

import asyncio
import os
import shlex
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import torch

from ngu import hardware
from ngu.config import Config, check_url
from ngu.errors import NguError
from ngu.guard import Guarded, temporary_folder
from ngu.network import is_loopback, prepare_collectives
from ngu.workers.client import Client

# torchrun's settings, our allocator's and our ranks' interface would mislead a server.
NOT_INHERITED = (
    *("RANK", "LOCAL_", "GROUP_", "ROLE_", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_"),
    *("PYTORCH_CUDA_ALLOC_CONF", "GLOO_SOCKET_IFNAME"),
)
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
SETTINGS = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1"}  # the first adds our routes
LONGEST_SOCKET_FOLDER = 70  # bytes: a socket's path has 107, and vLLM names each by a UUID


class Server:
    def __init__(
        self, command: list[str], environment: dict[str, str], log: Path, uds: Path
    ) -> None:
        self.command, self.environment, self.log, self.uds = command, environment, log, uds
        self.starts = 0
        self.start()

    def start(self) -> None:
        self.starts += 1
        self.uds.unlink(missing_ok=True)
        with self.log.open("ab") as log:
            command = [*self.command, "--uds", str(self.uds)]
            self.process = Guarded(command, env=self.environment, stdout=log, stderr=log)

    def close(self) -> str:
        return self.process.close()

    def last_words(self) -> str:
        lines = self.log.read_bytes()[-20_000:].decode(errors="replace").splitlines()
        return "\n".join([f"{self.log} ends:", *lines[-12:]])


@dataclass(eq=False)
class Worker:
    number: int
    client: Client
    server: Server | None = None  # None if we only attach to it
    serving: bool = False  # it has whole, current weights and takes rounds
    reachable: bool = False  # it answers, and so takes part in the next sync
    listed: bool = False  # it comes from the roster
    leaving: bool = False  # it is off the roster, and only finishes the rounds that it has
    cause: str = "it has not answered yet"  # why it is not serving
    refusals: int = 0  # times in a row that it answered, yet could not be put in service
    progress_s: float = 0.0  # when it last did work, or had none
    tasks: set[asyncio.Task[None]] = field(default_factory=set)  # one for each round that it has

    def __str__(self) -> str:
        return (
            f"vLLM worker {self.number} ({self.server.log if self.server else self.client.address})"
        )


@contextmanager
def start_workers(config: Config, longest: int) -> Iterator[list[Worker]]:
    """Our own servers listen on Unix sockets in a private folder, so they need no ports."""
    _check_addresses(config)
    listed = read_roster(config)
    if config.vllm_roster and not (listed or config.vllm_urls or config.vllm_gpus):
        raise NguError(f"--vllm-roster {config.vllm_roster} names no worker to start with")
    gpus = _choose_gpus(config)
    if gpus and not shutil.which(config.vllm_program):
        raise NguError(f"cannot find {config.vllm_program}: install vLLM, or set --vllm-program")
    try:
        extra = shlex.split(config.vllm_args)
    except ValueError as error:
        raise NguError(f"--vllm-args: {error}") from error
    prepare_collectives(config)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(NOT_INHERITED)}
    command = [
        *(config.vllm_program, "serve", config.model, "--max-model-len", str(longest)),
        *("--dtype", str(hardware.choose(config)[1]).removeprefix("torch.")),
        *("--logprobs-mode", "processed_logprobs", "--generation-config", "vllm"),
        *("--weight-transfer-config", '{"backend": "ngu"}', "--disable-uvicorn-access-log"),
        *("--gpu-memory-utilization", "0.9"),  # vLLM's default leaves none for weight sync
    ]
    workers = []
    with ExitStack() as stack:
        sockets = stack.enter_context(temporary_folder())
        if len(os.fsencode(sockets)) <= LONGEST_SOCKET_FOLDER:  # a killed vLLM leaves its own
            inherited.setdefault("VLLM_RPC_BASE_PATH", str(sockets))
        for number, devices in enumerate(gpus):
            server = Server(
                [*command, "--tensor-parallel-size", str(len(devices)), *extra],
                LOOPBACK | inherited | SETTINGS | {"CUDA_VISIBLE_DEVICES": ",".join(devices)},
                Path(str(config.out), f"vllm-{number}.log"),
                sockets / str(number),
            )
            stack.enter_context(closing(server))
            workers.append(Worker(number, Client(str(server.uds), config.worker_timeout_s), server))
        for url in (*config.vllm_urls, *listed):
            client = Client(url, config.worker_timeout_s)
            workers.append(Worker(len(workers), client, listed=url in listed))
        yield workers


def _choose_gpus(config: Config) -> list[list[str]]:
    """For each server to start, its CUDA_VISIBLE_DEVICES. Users number GPUs as we see them."""
    count = 0 if config.device == "cpu" else torch.cuda.device_count()
    learners = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    chosen = [entry.split(",") for entry in config.vllm_gpus]
    if not (chosen or config.vllm_urls or config.vllm_roster):
        chosen = [[str(index)] for index in range(learners, count)]
        if not chosen:
            raise NguError(
                "--sampler vllm finds no GPU that the learner leaves free. Give --vllm-urls, or "
                "use --sampler embedded"
            )
    if not count:
        return chosen
    named = [index for entry in chosen for index in entry]
    free = [str(index) for index in range(learners, count)]
    if len(set(named)) < len(named) or not set(named) <= set(free):
        raise NguError(f"--vllm-gpus must name each GPU once, out of: {' '.join(free) or 'none'}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [[visible.split(",")[int(i)] if visible else i for i in entry] for entry in chosen]


def _check_addresses(config: Config) -> None:
    try:
        socket.create_server((config.sync_address, 0)).close()
    except OSError as error:
        raise NguError(f"cannot listen on --sync-address {config.sync_address}: {error}") from error
    for url in config.vllm_urls:
        _check_reach(config, url)
    if len({url.rstrip("/") for url in config.vllm_urls}) < len(config.vllm_urls):
        raise NguError("--vllm-urls names a server twice")


def read_roster(config: Config) -> list[str]:
    """Its URLs, but for those that --vllm-urls has too. `#` starts a comment."""
    if not config.vllm_roster:
        return []
    try:
        lines = Path(config.vllm_roster).read_text(encoding="utf-8-sig").splitlines()
        urls = [url.rstrip("/") for line in lines for url in line.partition("#")[0].split()]
        for url in urls:
            check_url(url, f"--vllm-roster {config.vllm_roster}")
            _check_reach(config, url)
    except (OSError, ValueError) as error:
        raise NguError(f"cannot use --vllm-roster {config.vllm_roster}: {error}") from error
    fixed = {url.rstrip("/") for url in config.vllm_urls}
    return [url for url in dict.fromkeys(urls) if url not in fixed]


def _check_reach(config: Config, url: str) -> None:
    if is_loopback(config.sync_address) and not is_loopback(urlsplit(url).hostname or ""):
        raise NguError(f"set --sync-address to this machine's address as {url} reaches it")
