"""Speaks OpenAI's streaming completions protocol."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson

from common.machine.errors import StartupError
from kvrelay_cli.bench.reply import Reply

MODELS_TIMEOUT = 30.0
MAX_EVENT_BYTES = 16 << 20


@dataclass(frozen=True)
class Model:
    name: str
    max_model_len: int | None


class _Failure(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        self.kind, self.detail = kind, detail


@dataclass(frozen=True)
class Client:
    http: aiohttp.ClientSession
    base_url: str
    timeout: float

    async def find_model(self, name: str | None) -> Model:
        """The named model, or the server's first. A named one need not be listed."""
        url = f"{self.base_url}/v1/models"
        try:
            async with (
                asyncio.timeout(MODELS_TIMEOUT),
                self.http.get(url, allow_redirects=False) as response,
            ):
                status, body = response.status, await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise StartupError(
                f"cannot reach {url} ({_one_line(str(error)) or 'timed out'}); "
                "start the server or correct --base-url"
            ) from None
        if status in (401, 403):
            raise StartupError(f"{url} answered HTTP {status}; pass a valid --api-key")
        for model in _listed_models(body):
            if name in (None, model.name):
                return model
        if name is None:
            raise StartupError(
                f"{url} lists no model (HTTP {status}); "
                "wait until the server is ready, correct --base-url or pass --model"
            )
        return Model(name, None)

    async def complete(self, body: bytes, reply: Reply) -> None:
        """Fill in `reply` as the stream arrives. A failure is recorded there, never raised."""
        reply.send_lag = max(0.0, time.perf_counter() - reply.due)
        try:
            async with (
                asyncio.timeout(self.timeout),
                self.http.post(
                    f"{self.base_url}/v1/completions", data=body, allow_redirects=False
                ) as response,
            ):
                if response.status != 200:
                    text = (await response.content.read(1000)).decode(errors="replace")
                    raise _Failure(f"http_{response.status}", text)
                await _read_stream(response.content, reply)
        except _Failure as failure:
            reply.error, reply.detail = failure.kind, _one_line(failure.detail)
        except TimeoutError:
            reply.error, reply.detail = "timeout", f"unfinished after {self.timeout:g} s"
        except aiohttp.ClientConnectorError as error:
            reply.error, reply.detail = "no_connection", _one_line(str(error))
        except (aiohttp.ClientError, OSError) as error:
            reply.error, reply.detail = "broken_stream", _one_line(str(error))
        reply.ended = time.perf_counter()


@asynccontextmanager
async def connect(base_url: str, api_key: str | None, timeout: float) -> AsyncIterator[Client]:
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    # A cap on connections would make the load closed-loop. Reusing a connection would race with
    # the server's idle timeout, and show as a miss.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=aiohttp.ClientTimeout()
    ) as http:
        yield Client(http, base_url, timeout)


def request_body(model: str, prompt: list[int], max_tokens: int) -> bytes:
    return orjson.dumps(
        {
            "model": model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )


async def _read_stream(content: aiohttp.StreamReader, reply: Reply) -> None:
    finished, rest = False, b""
    while chunk := await content.readany():
        now = time.perf_counter()
        *lines, rest = (rest + chunk).split(b"\n")
        if len(rest) > MAX_EVENT_BYTES:
            raise _Failure("bad_stream", "an event has no end")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            data = line[5:].strip()
            if data == b"[DONE]":
                if finished:
                    return
            elif data:
                try:
                    finished |= _take_event(orjson.loads(data), reply, now)
                except (ValueError, TypeError, AttributeError, LookupError):
                    raise _Failure("bad_stream", f"unreadable event {data[:100]!r}") from None
    if not finished:
        raise _Failure("broken_stream", "the stream ended without a finish_reason")


def _take_event(event: dict[str, Any], reply: Reply, now: float) -> bool:
    """Record one event; True if it finishes the reply."""
    if error := event.get("error"):
        raise _Failure("stream_error", str(error))
    if usage := event.get("usage"):
        reply.prompt_tokens = _count(usage, "prompt_tokens")
        reply.completion_tokens = _count(usage, "completion_tokens")
        reply.cached_tokens = _count(usage.get("prompt_tokens_details"), "cached_tokens")
        reply.fallbacks = _count(event.get("kvrelay"), "fallbacks")
    if not (choices := event.get("choices")):
        return False
    reason = choices[0].get("finish_reason")
    if reason in ("abort", "error"):
        raise _Failure("stream_error", f"finish_reason is {reason}")
    # Some servers send finish_reason in an event of its own, after the last token.
    if reply.token_events < reply.request.output_len:
        reply.add_token(now)
    return bool(reason)


def _count(fields: object, name: str) -> int | None:
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if isinstance(value, int) else None


def _listed_models(body: bytes) -> list[Model]:
    try:
        return [Model(m["id"], _count(m, "max_model_len")) for m in orjson.loads(body)["data"]]
    except (ValueError, TypeError, LookupError):
        return []


def _one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:300]
