"""One worker's engine, with no server, against the card's own limits and against cuBLAS."""

import asyncio
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks.gpu.cublas import on_cublas
from benchmarks.gpu.model import REFERENCE
from benchmarks.gpu.sizes import Size
from common.cluster.settings import EngineSettings, ModelSettings, ShardSettings, WorkerSettings
from common.engine.client import EngineClient, Job
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.events import Reservation
from common.engine.core.scheduler import Limits
from common.engine.core.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.engine.goals import Generation
from common.engine.gpu.graphs import GraphDecoder
from common.engine.layers.parameters import matrices_of
from common.engine.ops.cuda.device import Device
from common.engine.runner.decoder import Decoder
from common.kv.blocks import BLOCK_TOKENS
from common.kv.pieces import MAX_COPY_BYTES, MAX_SOURCE_BYTES, Grid, PieceSet
from common.model.spec import ModelSpec
from common.sampling.policy import SamplingPolicy
from common.telemetry.logs import start_logging
from common.worker.loading import load_model, new_runner
from common.worker.page_copies import PageCopies
from kvrelay.v1.inference_pb2 import Sampling

_TRIES = 3


def best_seconds(device: Device, work: Callable[[], object]) -> float:
    times = []
    for _ in range(1 + _TRIES):
        device.record_event().synchronize()
        began = time.perf_counter()
        work()
        device.record_event().synchronize()
        times.append(time.perf_counter() - began)
    return min(times[1:])


def measure_limits(device: Device, side: int) -> tuple[float, float]:
    """Bytes read a second, and floating-point operations a second, in bfloat16."""
    tall = torch.randn(16 * side, side, dtype=torch.bfloat16, device=device.where)
    left, right = tall[:side], tall[side : 2 * side].T

    def ten_times(work: Callable[[], object]) -> float:
        return best_seconds(device, lambda: [work() for _ in range(10)]) / 10

    reading = min(ten_times(tall.sum), ten_times(lambda: torch.mm(left[:1], tall.T)))
    return tall.nbytes / reading, 2 * side**3 / ten_times(lambda: torch.mm(left, right))


async def _token_times(engine: EngineClient, prompt: list[int], sampling: Sampling) -> list[float]:
    """The time at which the prompt was sent, followed by the time of each token."""
    times = [time.perf_counter()]
    job = Job(list(prompt), b"", Generation(SamplingPolicy(sampling, len(prompt))))
    with engine.admit(job):
        reservation = await job.next_event()
        assert isinstance(reservation, Reservation) and not reservation.cached_blocks
        await engine.start(job, reservation.page_generation, 0)
        for _ in range(sampling.max_tokens):
            await job.next_event()
            times.append(time.perf_counter())
    return times


class Loads:
    def __init__(self, decoder: GraphDecoder, pages: int, size: Size) -> None:
        self._decoder, self._pages, self._size = decoder, pages, size

    async def _serve(self, users: int, prompt: int, sampling: Sampling) -> list[list[float]]:
        decoder, capacity = self._decoder, self._decoder.capacity
        limits = Limits(capacity.step_tokens, capacity.sequences)
        runner = new_runner(decoder, self._pages, limits, speculates=False)
        engine = EngineClient(runner, lambda _: None)
        try:
            prompts = [self._size.prompt(prompt) for _ in range(users)]
            return await asyncio.gather(
                *(_token_times(engine, tokens, sampling) for tokens in prompts)
            )
        finally:
            await engine.stop()
            decoder.ops.rest()

    def first_token_seconds(self, prompt: int) -> float:
        runs = [asyncio.run(self._serve(1, prompt, Sampling(max_tokens=1))) for _ in range(_TRIES)]
        return median(first - sent for ((sent, first),) in runs)

    def streaming(self, users: int, prompt: int, temperature: float = 0.0) -> float:
        """Tokens a second, while every user's stream is running."""
        reply = min(self._size.reply, self._decoder.capacity.context - prompt)
        sampling = Sampling(max_tokens=reply, temperature=temperature, top_p=0.9)
        times = np.array(asyncio.run(self._serve(users, prompt, sampling)))
        began, ended = times[:, 1].max(), times[:, -1].min()
        return float(((began < times) & (times <= ended)).sum() / (ended - began))


def transfer_rates(decoder: GraphDecoder, tokens: int) -> tuple[float, float]:
    """Bytes a second out of the pages and into them, with checksums, as through shared memory."""
    layout, copies, device = decoder.layout, PageCopies(decoder.pages), decoder.ops.device
    table = range(tokens // BLOCK_TOKENS)
    arena = memoryview(bytearray(len(table) * layout.block_bytes))

    def places(most_bytes: int) -> list[tuple[PieceSet, memoryview, list[int]]]:
        grids = Grid(table, range(layout.pieces)).split(most_bytes // layout.piece_bytes)
        parts = (PieceSet(own.blocks, own.layers, own.blocks, layout.piece_bytes) for own in grids)
        return [
            (own, arena, own.in_slots([layout.block_bytes * at for at in own.blocks]))
            for own in parts
        ]

    pushed, pulled = places(MAX_SOURCE_BYTES), places(MAX_COPY_BYTES)
    checksums = [copies.copy_out(table, *place) for place in pulled]

    def write() -> None:
        for place, expected in zip(pulled, checksums, strict=True):
            assert not copies.copy_in(table, *place, expected)

    reading = best_seconds(device, lambda: [copies.copy_out(table, *place) for place in pushed])
    return len(arena) / reading, len(arena) / best_seconds(device, write)


def prefill_operations(spec: ModelSpec, tokens: int) -> float:
    """The floating-point operations that kvrelay does for a prompt.

    For every token but the last, the last layer computes only keys and values.
    """
    *layers, head = (
        matrix.outputs * matrix.inputs
        for matrix in matrices_of(Decoder.tensors(spec))
        if matrix.multiplied
    )
    layer, qkv = sum(layers) / len(spec.layers), layers[0]
    attention = 2 * tokens**2 * spec.attentions[0].heads * spec.attentions[0].head_dim
    return (len(spec.layers) - 1) * (2 * tokens * layer + attention) + 2 * (tokens * qkv + head)


def check_logits(decoder: GraphDecoder, folder: Path) -> None:
    reference = json.loads((folder / REFERENCE).read_text())
    pages = list(range(-(-len(reference["prompt"]) // WIDE_TOKENS) * WIDE_PAGES))
    decoder.queue([ScheduledChunk(reference["prompt"], 0, pages, 1)])
    agreement = np.corrcoef(decoder.ops.to_numpy(decoder.logits, 1)[0], reference["logits"])[0, 1]
    print(f"correlation with transformers' logits: {agreement:.4f}")
    if not agreement > 0.95:
        sys.exit("the two do not compute the same model, so its speed is not measured")


def report(decoder: GraphDecoder, pages: int, size: Size) -> None:
    device, spec, loads = decoder.ops.device, decoder.spec, Loads(decoder, pages, size)
    bandwidth, peak = measure_limits(device, size.square)
    print(f"{device.name}: reads {bandwidth / 1e9:,.0f} GB/s, multiplies {peak / 1e12:.3g} TFLOP/s")
    print("\n| load | tokens a second | |\n| --- | --- | --- |")
    weights = sum(
        2 * matrix.outputs * matrix.inputs
        for matrix in matrices_of(Decoder.tensors(spec))
        if matrix.multiplied
    )
    for prompt in (size.question, size.long_prompt):
        rate = loads.streaming(1, prompt)
        share = rate * (weights + prompt * decoder.layout.block_bytes / BLOCK_TOKENS) / bandwidth
        print(f"| one user, after {prompt:,} tokens | {rate:,.0f} | {share:.0%} of bandwidth |")
    for prompt in (size.question, size.long_prompt):
        seconds = loads.first_token_seconds(prompt)
        share = prefill_operations(spec, prompt) / seconds / peak
        note = f"{share:.0%} of the multiply rate; {1000 * seconds:,.0f} ms"
        print(f"| a prompt of {prompt:,} | {prompt / seconds:,.0f} | {note} |")

    ours, theirs = [], []
    for _ in range(_TRIES):
        ours.append(loads.streaming(size.users, size.question))
        if size.device == "cuda":
            with on_cublas(decoder):
                theirs.append(loads.streaming(size.users, size.question))
    note = (
        f"{median(ours) / median(theirs):.2f} times cuBLAS's {median(theirs):,.0f}"
        if theirs
        else ""
    )
    print(f"| {size.users} users | {median(ours):,.0f} | {note} |")
    rate = loads.streaming(size.users, size.question, temperature=1.0)
    print(f"| {size.users} users, with top-p | {rate:,.0f} | |")
    leaving, arriving = transfer_rates(decoder, size.long_prompt // 4)
    print(f"\nKV leaves the pages at {leaving / 1e9:.1f} GB/s and enters at {arriving / 1e9:.1f}")


def run(folder: Path, size: Size) -> None:
    start_logging("worker", "text")
    engine = EngineSettings(
        "cuda",
        gpu_memory_utilization=0.8,  # leaves memory free for `measure_limits`
        cuda_on_cpu=size.device == "cpu",
        kv_cache_memory="1MiB" if size.device == "cpu" else "auto",
        max_num_seqs=size.users,
        max_num_batched_tokens=size.step_tokens,
        cache_dir=str(folder / "cache"),
    )
    loaded = load_model(WorkerSettings(ModelSettings(str(folder)), engine, ShardSettings(), True))
    assert isinstance(loaded.decoder, GraphDecoder)
    check_logits(loaded.decoder, folder)
    report(loaded.decoder, loaded.pages, size)
