"""One vLLM server, as HTTP calls."""

import errno
import re
from typing import Any

import aiohttp
import msgspec

from ngu.rollout import Round, Sampling

PROGRESS = re.compile(rb"^vllm:(?:prompt|generation)_tokens_total\S* (\S+)", re.MULTILINE)


class WorkerError(Exception):
    """A worker failed a call. The message says how."""


class RequestError(WorkerError):
    """The fault is in the request or in our own process, so any other worker would fail too."""


# Only the fields that we read. Skipping the rest makes parsing several times faster.


class _Token(msgspec.Struct, gc=False):
    logprob: float


class _Logprobs(msgspec.Struct):
    content: list[_Token]


class _Span(msgspec.Struct):
    version: str


class _Choice(msgspec.Struct):
    index: int
    finish_reason: str
    token_ids: list[int]
    logprobs: _Logprobs
    weight_versions: list[_Span]


class _Response(msgspec.Struct):
    choices: list[_Choice]


_decode = msgspec.json.Decoder(_Response).decode


class Client:
    """Takes a URL or the path of a Unix socket. Use it from one event loop."""

    def __init__(self, address: str, timeout_s: float) -> None:
        self.address, self.timeout_s = address, timeout_s
        self._session: aiohttp.ClientSession | None = None

    async def call(self, route: str, body: Any = None, patience: float | None = 1) -> bytes:
        """GET, or with a body POST. `patience` is in time-outs; None waits for ever."""
        is_url = "://" in self.address
        if self._session is None:
            # Shorter than the server's 5 s, so that we never reuse a connection as it closes.
            options: dict[str, Any] = {"limit": 0, "keepalive_timeout": 2}
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(**options)
                if is_url
                else aiohttp.UnixConnector(self.address, **options),
                headers={"Content-Type": "application/json"},
            )
        url = (self.address.rstrip("/") if is_url else "http://localhost") + route
        limit = aiohttp.ClientTimeout(patience and patience * self.timeout_s)
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            async with self._session.request(method, url, data=data, timeout=limit) as response:
                content = await response.read()
        except TimeoutError:
            raise WorkerError(f"no answer to {route} in {limit.total:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            kind = RequestError if getattr(error, "errno", 0) == errno.EMFILE else WorkerError
            raise kind(f"{route}: {str(error) or type(error).__name__}") from None
        if not response.ok:
            detail = content[:500].decode(errors="replace")
            kind = RequestError if response.status in (400, 422) else WorkerError
            raise kind(f"{route} answered {response.status}: {detail}")
        return content

    async def get(self, route: str, key: str) -> Any:
        try:
            return msgspec.json.decode(await self.call(route))[key]
        except (msgspec.DecodeError, KeyError, TypeError):
            raise WorkerError(f"{route} gave no {key}: this is not a vLLM server") from None

    async def progress(self) -> float:
        """A count that grows for as long as it computes tokens."""
        if not (counts := PROGRESS.findall(await self.call("/metrics"))):
            raise WorkerError("/metrics counts no tokens: drop --disable-log-stats")
        return sum(map(float, counts))

    async def generate(
        self, round_: Round, limit: int, sampling: Sampling, stops: frozenset[int], label: str
    ) -> None:
        """Fill the round in. Every token must come from weights whose name starts with `label`."""
        parameters = {
            "n": len(round_.samples),
            "seed": round_.samples[0].seed,  # sample i uses seed + i
            "max_tokens": limit,
            "temperature": sampling.temperature,
            "stop_token_ids": sorted(stops),
            "top_k": 0,
            "top_p": sampling.top_p,
            "min_p": 0,
            "repetition_penalty": 1,
            "logprobs": 0,
            "detokenize": False,
        }
        body = {"token_ids": round_.prompt, "sampling_params": parameters}
        try:
            choices = _decode(await self.call("/inference/v1/generate", body, None)).choices
        except msgspec.DecodeError as error:
            raise WorkerError(f"it sent a round that we cannot read: {error}") from None
        versions = {span.version for choice in choices for span in choice.weight_versions}
        if not versions or not all(version.startswith(label) for version in versions):
            raise WorkerError(f"it served weights that this run did not send: {sorted(versions)}")
        if len(choices) != len(round_.samples) or not all(
            choice.finish_reason in ("stop", "length")
            and 0 < len(choice.token_ids) == len(choice.logprobs.content)
            for choice in choices
        ):
            raise WorkerError("it broke a round off")
        round_.version = min(int(version.removeprefix(label)) for version in versions)
        for choice in choices:
            sample = round_.samples[choice.index]
            sample.tokens, sample.truncated = choice.token_ids, choice.token_ids[-1] not in stops
            sample.logps = [token.logprob for token in choice.logprobs.content]

    async def close(self) -> None:
        if self._session:
            await self._session.close()
