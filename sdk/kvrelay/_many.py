"""`generate_many` and `score_many`: a few prompts at a time, with their results in order."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import aclosing, closing
from typing import TypeAlias, TypeVar

from kvrelay._errors import Error, OverloadedError
from kvrelay._types import Chunk, GenerateOptions, Prompt, Reply, Score

DEFAULT_CONCURRENCY = 32

T = TypeVar("T")
Result: TypeAlias = Reply | Score | Error


class PromptBatch:
    """`run` and `run_async` are given what starts the call for the prompt at an index."""

    def __init__(
        self, prompts: Iterable[Prompt], concurrency: int, return_exceptions: bool
    ) -> None:
        if isinstance(prompts, str | bytes | Mapping):
            raise TypeError("prompts must be a list of prompts; use generate or score for one")
        if concurrency < 1:
            raise ValueError("concurrency must be at least 1")
        self.prompts, self._return_exceptions = list(prompts), return_exceptions
        self._concurrency = min(concurrency, len(self.prompts))
        self._indices = iter(range(len(self.prompts)))
        self._results: dict[int, Result] = {}
        self._chunks_received = 0
        self._stopped = False

    def one_each(self, name: str, values: Iterable[T] | None) -> list[T | None]:
        """The argument `name`, which has a value for each prompt if it is given."""
        if values is None:
            return [None] * len(self.prompts)
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"{name} must be a list, with an entry for each prompt")
        listed: list[T | None] = list(values)
        if len(listed) != len(self.prompts):
            raise ValueError(f"{name} has {len(listed)} entries for {len(self.prompts)} prompts")
        return listed

    def seeded(
        self, options: GenerateOptions, seeds: Iterable[int] | None
    ) -> list[GenerateOptions]:
        """Each prompt's options."""
        if seeds is None:
            return [options] * len(self.prompts)
        if options.get("seed") is not None:
            raise TypeError("give seed or seeds, not both")
        return [{**options, "seed": seed} for seed in self.one_each("seeds", seeds)]

    def _received(self, index: int, chunk: Chunk | Score) -> None:
        self._chunks_received += 1
        if result := chunk.reply if isinstance(chunk, Chunk) else chunk:
            self._results[index] = result

    def _failed(self, index: int, error: Error, chunks_before: int) -> None:
        # If our other prompts made progress meanwhile, they may be the overload. Leaving this
        # prompt without a result has it tried again.
        if isinstance(error, OverloadedError) and self._chunks_received > chunks_before:
            return
        error.add_note(f"for prompts[{index}]")
        if not self._return_exceptions:
            raise error
        self._results[index] = error

    def _in_order(self) -> list[Result]:
        return [self._results[index] for index in range(len(self.prompts))]

    def run(self, stream: Callable[[int], Generator[Chunk | Score, None, None]]) -> list[Result]:
        def work() -> None:
            for index in self._indices:
                while index not in self._results:
                    chunks_before = self._chunks_received
                    try:
                        with closing(stream(index)) as chunks:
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
        self, stream: Callable[[int], AsyncGenerator[Chunk | Score, None]]
    ) -> list[Result]:
        async def work() -> None:
            for index in self._indices:
                while index not in self._results:
                    chunks_before = self._chunks_received
                    try:
                        async with aclosing(stream(index)) as chunks:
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
