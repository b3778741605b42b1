"""Each kernel as a share of what the machine can do: python -m benchmarks.kernels [MODEL] [KERNELS]

Shared machines change speed from second to second, so the limit is measured beside every run of
a kernel, and the median of the pairs' ratios is reported. The limit of a
product is always that of floats, which a quantised one may exceed.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import cast

import numpy as np

from common.cluster.settings import DEFAULT_MODEL
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import SamplingParams
from common.engine.layers.parameters import matrices_of
from common.engine.ops._native import Pages, runnable_kernels
from common.engine.ops.native import NativeOps
from common.engine.ops.packing import layouts_of
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.stored_model import open_model
from common.kv.blocks import BLOCK_TOKENS
from common.machine.folders import cache_folder
from common.machine.limits import usable_cores
from common.model.lookup import find_model
from common.model.spec import MlpSpec
from common.model.tensors import Matrix

_HERE = Path(__file__).parent
_AVX512 = ["-DKVRELAY_AVX512", "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]
_FLAGS = {
    "avx512": _AVX512,
    "avx512_vnni": _AVX512,
    "avx512_amx": _AVX512,
    "avx512_bf16": [*_AVX512, "-DKVRELAY_BF16_DOT", "-mavx512bf16"],
    "avx2": ["-DKVRELAY_AVX2", "-mavx2", "-mfma"],
    "neon": ["-DKVRELAY_NEON"],
    "neon_dot": ["-DKVRELAY_NEON"],
}
_CONTEXT, _STREAMS, _RUNS = 2048, 16, 9


class Limits:
    def __init__(self, kernels: str, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / "limits.so"
            compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-O3", "-shared", "-fPIC"]
            flags = [*_FLAGS[kernels], "-Wno-psabi"]
            include = f"-I{_HERE.parent}/common/engine/ops/csrc"
            source = str(_HERE / "limits.cpp")
            subprocess.run([*compiler, *flags, include, source, "-o", str(library)], check=True)
            self._native = ctypes.CDLL(str(library))
        self._native.multiply.restype = self._native.read_memory.restype = ctypes.c_double
        self._memory = [np.ones((512 << 20) // threads, np.uint8) for _ in range(threads)]
        self._pool = ThreadPoolExecutor(threads)

    def _rate(self, work: Callable[[int], float]) -> float:
        def pinned(thread: int) -> float:
            # Two threads woken at once can land on one core, which would understate the limit.
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, [sorted(os.sched_getaffinity(os.getpid()))[thread]])
            return work(thread)

        time.sleep(0.005)  # the kernels' threads spin for a moment before they sleep
        began = time.perf_counter()
        return sum(self._pool.map(pinned, range(len(self._memory)))) / (time.perf_counter() - began)

    def flops(self) -> float:
        return self._rate(lambda _: self._native.multiply(ctypes.c_long(10**7), _scratch()))

    def bytes(self) -> float:
        def read(thread: int) -> float:
            data = self._memory[thread][-self._memory[thread].ctypes.data % 64 :]
            start, size = ctypes.c_void_p(data.ctypes.data), ctypes.c_long(len(data))
            return float(self._native.read_memory(start, size, _scratch()))

        return self._rate(read)


def _scratch() -> object:
    return (ctypes.c_float * 512)()


def report(
    name: str, run: Callable[[], object], work: float, limit: Callable[[], float], runs: int = _RUNS
) -> None:
    run()
    rates, limits = [], []
    for _ in range(runs):
        limits.append(limit())
        began = time.perf_counter()
        run()
        rates.append(work / (time.perf_counter() - began))
    share = median(rate / most for rate, most in zip(rates, limits, strict=True))
    unit = "GB/s" if limit.__name__ == "bytes" else "GFLOP/s"
    print(
        f"| {name} | {work / median(rates) * 1000:.1f} ms | {median(rates) / 1e9:.1f} {unit} "
        f"| {median(limits) / 1e9:.1f} | {share:.0%} |"
    )


def main(model: str = DEFAULT_MODEL, kernels: str = runnable_kernels()[0]) -> None:
    stored = open_model(find_model(model, None, weights=True), cache_folder(None))
    spec, checkpoint = stored.spec, stored.checkpoint
    ops = NativeOps(kernels, usable_cores(), compress=not stored.formats)
    blocks = _CONTEXT // BLOCK_TOKENS
    decoder = Decoder(spec, checkpoint, ops, Capacity(512, _STREAMS, _CONTEXT, _STREAMS * blocks))
    tables = [list(range(stream * blocks, (stream + 1) * blocks)) for stream in range(_STREAMS)]
    for layer in range(len(spec.layers)):
        pages = list(range(_STREAMS * blocks))
        piece = np.full(decoder.layout.piece_bytes // 2, 0x3F00, np.uint16).tobytes()
        decoder.pages.write([layer] * len(pages), pages, piece * len(pages))
    limits = Limits(kernels, usable_cores())

    shapes = matrices_of(Decoder.tensors(spec))
    layer_matrices = list(zip(shapes, ops.matrices(checkpoint, shapes), strict=True))
    del layer_matrices[4 * len(spec.layers) :]
    layer_weights = sum(shape.inputs * shape.outputs for shape, _ in layer_matrices)
    inputs = {shape.inputs: ops.operand(512, shape.inputs) for shape in shapes}
    outputs = {shape.outputs: ops.rows(512, shape.outputs) for shape, _ in layer_matrices}
    gated = ops.operand(512, cast(MlpSpec, spec.feed_forwards[0]).size)
    width = spec.attentions[0].heads * spec.attentions[0].head_dim
    qkv, attended = outputs[shapes[0].outputs], ops.operand(512, width)
    token_bytes = decoder.layout.block_bytes // BLOCK_TOKENS
    noise = np.random.default_rng(0)
    for size, operand in inputs.items():  # zeros would let the processor run cooler and faster
        values = ops.constant(noise.standard_normal((512, size), np.float32))
        ops.rms_norm(values, values, 1e-5, operand, 512)
        ops.run()

    def matmuls(rows: int) -> None:
        for shape, weight in layer_matrices:
            if shape.activation:
                ops.activate(inputs[shape.inputs], weight, gated, rows)
            else:
                ops.linear(inputs[shape.inputs], weight, outputs[shape.outputs], rows)
        ops.run()

    def attention(chunks: list[ScheduledChunk]) -> None:
        batch, native_pages = ops.batch(chunks), cast(Pages, decoder.pages)
        for layer in range(len(spec.layers)):
            ops.attend(qkv, native_pages, layer, batch, 0.125, 0, attended)
        ops.run()

    def steps(*all_steps: list[ScheduledChunk]) -> None:
        for chunks in all_steps:
            decoder.queue(chunks)
            ops.sample(decoder.logits, [SamplingParams() for chunk in chunks if chunk.logits])

    prompt_steps = [
        [ScheduledChunk([*range(512)], at, tables[0], False)] for at in range(0, _CONTEXT, 512)
    ]
    streams = [ScheduledChunk([1], _CONTEXT - 1, table, True) for table in tables]
    pair_flops = 4 * width * len(spec.layers)
    # The last layer of a prompt stops at its keys and values.
    kept = 1 - 1 / len(spec.layers)
    prompt_flops = _CONTEXT * (2 * layer_weights + pair_flops * _CONTEXT / 2) * kept
    print(f"{model}, {kernels}, {usable_cores()} threads\n")
    print("| kernel | time | rate | limit | share |\n| --- | --- | --- | --- | --- |")

    def weight_bytes(rows: int, matrices: list[Matrix]) -> float:
        layouts = (own for matrix in matrices for own in layouts_of(matrix, checkpoint.format))
        # A compressed square has 384 bytes of codes and a 4-byte header, in place of 512 bytes.
        is_compressed = rows <= ops.compressed_rows() and not stored.formats
        return sum(own.bytes for own in layouts) * (388 / 512 if is_compressed else 1)

    in_layers = [shape for shape, _ in layer_matrices]
    report("matmuls, 1 row", lambda: matmuls(1), weight_bytes(1, in_layers), limits.bytes)
    report("matmuls, 4 rows", lambda: matmuls(4), weight_bytes(4, in_layers), limits.bytes)
    report("matmuls, 16 rows", lambda: matmuls(16), 32 * layer_weights, limits.flops)
    report("matmuls, 512 rows", lambda: matmuls(512), 1024 * layer_weights, limits.flops)
    work: float = _STREAMS * _CONTEXT * token_bytes
    report("attention, 16 streams at 2,048", lambda: attention(streams), work, limits.bytes)
    work = pair_flops * 512 * (_CONTEXT - 256)
    report(
        "attention, a prompt's last 512", lambda: attention(prompt_steps[-1]), work, limits.flops
    )
    alone, work = (
        [ScheduledChunk([1], 191, tables[0], True)],
        weight_bytes(1, [shape for shape in shapes if shape.multiplied]) + 192 * token_bytes,
    )
    report("whole step, one user", lambda: steps(alone), work, limits.bytes)
    report("whole prompt of 2,048", lambda: steps(*prompt_steps), prompt_flops, limits.flops)


if __name__ == "__main__":
    main(*sys.argv[1:])
