"""`generate_many`: a few prompts at a time, with their replies in order."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import aclosing, closing

from kvrelay._errors import Error, OverloadedError
from kvrelay._types import Chunk, Prompt, Reply

DEFAULT_CONCURRENCY = 32


class PromptBatch:
    def __init__(
        self, prompts: Iterable[Prompt], concurrency: int, return_exceptions: bool
    ) -> None:
        if isinstance(prompts, str | bytes | Mapping):
            raise TypeError("generate_many takes a list of prompts; use generate for one")
        if concurrency < 1:
            raise ValueError("concurrency must be at least 1")
        self._prompts, self._return_exceptions = list(prompts), return_exceptions
        self._concurrency = min(concurrency, len(self._prompts))
        self._indices = iter(range(len(self._prompts)))
        self._results: dict[int, Reply | Error] = {}
        self._chunks_received = 0
        self._stopped = False

    def _received(self, index: int, chunk: Chunk) -> None:
        self._chunks_received += 1
        if chunk.reply:
            self._results[index] = chunk.reply

    def _failed(self, index: int, error: Error, chunks_before: int) -> None:
        # If our other prompts made progress meanwhile, they may be the overload. Leaving this
        # prompt without a result has it tried again.
        if isinstance(error, OverloadedError) and self._chunks_received > chunks_before:
            return
        error.add_note(f"for prompts[{index}]")
        if not self._return_exceptions:
            raise error
        self._results[index] = error

    def _in_order(self) -> list[Reply | Error]:
        return [self._results[index] for index in range(len(self._prompts))]

    def run(self, stream: Callable[[Prompt], Generator[Chunk, None, None]]) -> list[Reply | Error]:
        def work() -> None:
            for index in self._indices:
                while index not in self._results:
                    chunks_before = self._chunks_received
                    try:
                        with closing(stream(self._prompts[index])) as chunks:
                            for chunk in chunks:
                                if self._stopped:
                                    return
                                self._received(index, chunk)
                    except Error as error:
                        if self._stopped:
                            return
                        self._failed(index, error, chunks_before)

        pool = ThreadPoolExecutor(max(self._concurrency, 1))
        try:
            runners = [pool.submit(work) for _ in range(self._concurrency)]
            for ended in wait(runners, return_when=FIRST_EXCEPTION).done:
                ended.result()
        finally:
            self._stopped = True
            pool.shutdown(wait=False)
        return self._in_order()

    async def run_async(
        self, stream: Callable[[Prompt], AsyncGenerator[Chunk, None]]
    ) -> list[Reply | Error]:
        async def work() -> None:
            for index in self._indices:
                while index not in self._results:
                    chunks_before = self._chunks_received
                    try:
                        async with aclosing(stream(self._prompts[index])) as chunks:
                            async for chunk in chunks:
                                self._received(index, chunk)
                    except Error as error:
                        self._failed(index, error, chunks_before)

        runners = [asyncio.create_task(work()) for _ in range(self._concurrency)]
        try:
            await asyncio.gather(*runners)
        finally:
            for task in runners:
                task.cancel()
            await asyncio.gather(*runners, return_exceptions=True)
        return self._in_order()
