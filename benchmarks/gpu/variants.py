"""What weight formats, adapters and `--gpu-numerics cpu` do to the speed of a forward pass."""

import copy
import gc
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu.sizes import Size
from benchmarks.gpu.speed import best_seconds
from common.cluster.settings import EngineSettings
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.wide_pool import WIDE_PAGES, WIDE_TOKENS
from common.engine.gpu.graphs import GraphDecoder
from common.engine.layers.adapters import Adapter
from common.engine.ops.cuda.ops import CudaOps
from common.engine.ops.interface import Weight
from common.engine.runner.decoder import Capacity
from common.engine.selftest.formats import noise_matrix
from common.model.adapters import LowRank, StoredAdapter
from common.model.families import read_spec
from common.model.quantization.formats import Format, Quantized
from common.model.quantization.ggml import FORMATS
from common.model.tensors import Matrix
from common.model.weight_cache import WeightCache
from common.model.weights import Weights, plain_name
from common.worker.gpu_ops import cuda_ops

_DISTINCT_ROWS, _RANK, _STEPS = 256, 16, 5


class Variant(NamedTuple):
    name: str
    format: Format | None = None
    numerics: Literal["fast", "cpu"] = "fast"
    adapters: int = 0


VARIANTS = (
    Variant("bfloat16"),
    Variant("bfloat16, 8 adapters of rank 16", adapters=8),
    Variant("FP8, in blocks of 128", Format("FP8", 8, "float8_e4m3fn", block=128)),
    *(Variant(name, FORMATS[name]) for name in ("Q8_0", "Q4_K", "Q4_0")),
    Variant("Q4_0, `--gpu-numerics cpu`", FORMATS["Q4_0"], "cpu"),
    Variant("bfloat16, `--gpu-numerics cpu`", None, "cpu"),
)


def _noise(*shape: int) -> NDArray[Any]:
    return (np.random.default_rng(0).standard_normal(shape) / 50).astype(ml_dtypes.bfloat16)


class _NoiseWeights:
    """A matrix repeats its first rows, since to draw billions of numbers would take minutes."""

    identity = "noise"
    cache: WeightCache | None = None

    def __init__(self, format: Format | None) -> None:
        self._format, self._noise_matrix = format, cache(noise_matrix)

    def tensor(self, name: str, *shape: int, index: int | None = None) -> NDArray[Any]:
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        return _noise(_DISTINCT_ROWS, shape[1])[np.arange(shape[0]) % _DISTINCT_ROWS]

    def format(self, name: str) -> Format | None:
        return self._format

    def quantized(self, name: str, *shape: int, rows: slice) -> Quantized:
        assert self._format
        distinct = self._noise_matrix("w", self._format, _DISTINCT_ROWS, shape[1])
        return distinct[np.arange(shape[0])[rows] % _DISTINCT_ROWS]


def _copied_matrices(ops: CudaOps, weights: Weights, wanted: Sequence[Matrix]) -> list[Weight]:
    """Loads one matrix of each shape. Each of the others is a copy of that, in its own memory."""
    shapes = {(own.outputs, own.inputs): own for own in wanted}
    loaded = dict(zip(shapes, type(ops).matrices(ops, weights, [*shapes.values()]), strict=True))
    shared = {id(ops.device): ops.device}
    return [copy.deepcopy(loaded[own.outputs, own.inputs], dict(shared)) for own in wanted]


def _adapter(decoder: GraphDecoder) -> Adapter:
    parts = (part for matrix in decoder.adapters.matrices for part in matrix.parts)
    noise = cache(_noise)
    modules = {
        plain_name(part.name): LowRank(noise(_RANK, part.shape[1]), noise(part.shape[0], _RANK), 2)
        for part in parts
    }
    return decoder.adapters.load(StoredAdapter(modules, ""))


def measure(variant: Variant, folder: Path, size: Size) -> list[float]:
    """Tokens a second for one stream, for many, and for one chunk of a prompt."""
    spec = read_spec(size.config | {"model_type": "llama"})
    on_cpu, cache_dir = size.device == "cpu", str(folder / "cache")
    engine = EngineSettings(
        "cuda", cuda_on_cpu=on_cpu, gpu_numerics=variant.numerics, cache_dir=cache_dir
    )
    ops, pages = cuda_ops(engine, spec, 1), list(range(WIDE_PAGES * size.users))
    assert isinstance(ops, CudaOps)
    assert size.question < WIDE_TOKENS and size.step_tokens <= WIDE_TOKENS * size.users
    capacity = Capacity(size.step_tokens, size.users, size.step_tokens + WIDE_TOKENS, len(pages))
    with patch.object(ops, "matrices", partial(_copied_matrices, ops)):
        decoder = GraphDecoder(spec, _NoiseWeights(variant.format), ops, capacity)
    with patch("common.engine.gpu.graphs._SIZES", (1, size.users)):
        decoder.capture_graphs()
    adapters = [_adapter(decoder) for _ in range(variant.adapters)]

    def chunk(user: int, start: int, count: int) -> ScheduledChunk:
        own_pages = pages[WIDE_PAGES * user :]
        adapter = adapters[user % len(adapters)] if adapters else None
        return ScheduledChunk(size.prompt(count), start, own_pages, 1, adapter=adapter)

    def rate(chunks: list[ScheduledChunk], steps: int) -> float:
        def queue() -> None:
            for _ in range(steps):
                decoder.queue(chunks)

        seconds = best_seconds(ops.device, queue)
        return steps * sum(len(own.tokens) for own in chunks) / seconds

    streams = [chunk(user, size.question, 1) for user in range(size.users)]
    return [
        rate(streams[:1], _STEPS),
        rate(streams, _STEPS),
        rate([chunk(0, 0, size.step_tokens)], 1),
    ]


def run(folder: Path, size: Size) -> None:
    if size.device == "cuda":  # compiling takes longer than measuring, so it is done side by side
        small = size._replace(config=size.config | {"num_hidden_layers": 2, "vocab_size": 8192})
        with ProcessPoolExecutor(len(VARIANTS), multiprocessing.get_context("spawn")) as pool:
            list(pool.map(partial(measure, folder=folder, size=small), VARIANTS))
    print("Tokens a second, in forward passes alone:\n")
    print(f"| weights | one user | {size.users} users | a prompt of {size.step_tokens:,} |")
    print("| --- | --- | --- | --- |")
    for variant in VARIANTS:
        rates = measure(variant, folder, size)
        print(f"| {variant.name} |", *(f"{rate:,.0f} |" for rate in rates))
        gc.collect()  # a decoder's layers refer to one another, and hold the card's memory
