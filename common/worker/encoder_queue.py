"""Packs the texts of all calls into passes, which run on the engine's thread between its steps."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from common.engine.client import EngineClient
from common.engine.ops.interface import Floats
from common.engine.runner.text_encoder import PASS_TEXTS, PASS_TOKENS, Text, TextEncoder

# A call of up to this many tokens, such as a question, overtakes its tenant's longer ones.
_SHORT_TOKENS = 128
_LEAST_TURN_SECONDS = 0.005


@dataclass(eq=False)
class Call:
    tenant: str
    texts: Sequence[Text]
    taken: int = 0  # how many of the texts passes have taken
    rows: list[Floats] = field(default_factory=list)
    abandoned: bool = False
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None


@dataclass
class _Pass:
    calls: list[Call] = field(default_factory=list)  # the call of each text
    texts: list[Text] = field(default_factory=list)
    results: Floats | None = None

    @property
    def abandoned(self) -> bool:
        return all(call.abandoned for call in self.calls)

    def run(self, encoder: TextEncoder) -> Iterator[None]:
        """Keeps the thread for as long as the engine's last step did, so that each gets half.

        A short text is then done in one turn, however slow the steps are.
        """
        layers, until = encoder.encode(self.texts), time.perf_counter() + _LEAST_TURN_SECONDS
        try:
            while True:
                next(layers)
                if (paused := time.perf_counter()) >= until:
                    yield
                    resumed = time.perf_counter()
                    until = resumed + max(resumed - paused, _LEAST_TURN_SECONDS)
        except StopIteration as end:
            self.results = end.value


class EncoderQueue:
    """It belongs to the event loop."""

    def __init__(self, encoder: TextEncoder) -> None:
        self.encoder = encoder
        self.open_calls = self.encoded_tokens = 0
        self._waiting: dict[str, deque[Call]] = {}  # by tenant, in the order of their turns
        self._running: asyncio.Task[None] | None = None

    @contextmanager
    def submit(self, engine: EngineClient, tenant: str, texts: Sequence[Text]) -> Iterator[Call]:
        """Whatever is left of the call is dropped when the block ends."""
        call, calls = Call(tenant, texts), self._waiting.setdefault(tenant, deque())
        longer = (at for at, other in enumerate(calls) if not _is_short(other))
        calls.insert(next(longer, len(calls)) if _is_short(call) else len(calls), call)
        if not self._running or self._running.done():
            self._running = asyncio.create_task(self._run(engine))
        self.open_calls += 1
        try:
            yield call
        finally:
            self.open_calls -= 1
            call.abandoned = True

    def _next_pass(self) -> _Pass:
        """Tenants take turns, a text at a time."""
        batch, tokens = _Pass(), 0
        while self._waiting and tokens < PASS_TOKENS and len(batch.texts) < PASS_TEXTS:
            calls = self._waiting.pop(next(iter(self._waiting)))
            if not (call := calls[0]).abandoned:
                batch.calls.append(call)
                batch.texts.append(text := call.texts[call.taken])
                call.taken, tokens = call.taken + 1, tokens + len(text.tokens)
                call.begun.set()
            if call.abandoned or call.taken == len(call.texts):
                calls.popleft()
            if calls:
                self._waiting[call.tenant] = calls
        return batch

    async def _run(self, engine: EngineClient) -> None:
        while (batch := self._next_pass()).texts:
            try:
                await engine.run_between_steps(batch, batch.run(self.encoder))
            except Exception as error:
                for call in batch.calls:
                    call.error = error
                    call.ended.set()
            if batch.results is not None:
                self.encoded_tokens += sum(len(text.tokens) for text in batch.texts)
                for call, row in zip(batch.calls, batch.results, strict=True):
                    call.rows.append(row)
                    if len(call.rows) == len(call.texts):
                        call.ended.set()


def _is_short(call: Call) -> bool:
    return sum(len(text.tokens) for text in call.texts[call.taken :]) <= _SHORT_TOKENS
