"""Windowed and recurrent models beside the machine's limits: python -m benchmarks.families [NAME]

Each has the shape of a published model of about half a billion parameters, and random weights.
benchmarks/kernels.py describes how the limits are measured.
"""

import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from benchmarks.kernels import Limits, report
from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import SamplingParams
from common.engine.layers.parameters import matrices_of
from common.engine.ops._native import runnable_kernels
from common.engine.ops.native import NativeOps
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.runner.footprint import matrix_values
from common.engine.runner.memory import layer_bytes
from common.engine.selftest.tiny_model import NoiseWeights
from common.kv.blocks import blocks_covering
from common.machine.limits import usable_cores
from common.model.families import read_spec
from common.model.spec import AttentionSpec, ModelSpec, RecurrenceSpec

_PROMPT, _STEP, _CONTEXT = 1024, 256, 192


def _config(family: str, *sizes: int, **options: object) -> dict[str, object]:
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
    names += ["num_attention_heads", "num_key_value_heads"]
    return {
        "model_type": family,
        "tie_word_embeddings": True,
        **dict(zip(names, sizes, strict=True)),
        **options,
    }


_SHAPES = {
    "Qwen3.5-0.8B": _config(
        "qwen3_5_text", 248_320, 1024, 3584, 24, 8, 2, linear_num_value_heads=16
    ),
    "granite-4.0-h-350m": _config(
        *("granitemoehybrid", 100_352, 768, 2048, 32, 12, 4),
        layer_types=["attention" if at in (10, 13, 17, 27) else "mamba" for at in range(32)],
        shared_intermediate_size=2048,
        mamba_n_heads=48,
        mamba_d_state=128,
    ),
    "LFM2-700M": _config(
        "lfm2", 65_536, 1536, 10_240, 16, 24, 8, full_attn_idxs=[2, 5, 8, 10, 12, 14]
    ),
    "gemma-3-1b": _config("gemma3_text", 262_144, 1152, 6912, 26, 4, 1, sliding_window=512),
}


class _NormalWeights(NoiseWeights):
    """Normally distributed, as trained ones are, so that they compress as much."""

    _values = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)

    def tensor(self, name: str, *shape: int, index: int | None = None) -> NDArray[Any]:
        return np.resize(self._values, shape) if len(shape) == 2 else super().tensor(name, *shape)


def _prompt_flops(spec: ModelSpec) -> float:
    """Of the products, attention and the recurrences, without the last layer."""
    multiply_adds = matrix_values(Decoder.tensors(spec)[:-2]) * _PROMPT
    for mixer in (layer.mixer for layer in spec.layers[:-1]):
        if isinstance(mixer, AttentionSpec):
            keys = sum(min(seen, mixer.window or seen) for seen in range(1, _PROMPT + 1))
            multiply_adds += 2 * mixer.heads * mixer.head_dim * keys
        elif isinstance(mixer, RecurrenceSpec):  # one to write each value, and one to read it
            multiply_adds += 2 * mixer.width * mixer.key_dim * _PROMPT
    return 2 * multiply_adds


def _measure(name: str, kernels: str, limits: Limits) -> None:
    spec, ops = read_spec(_SHAPES[name]), NativeOps(kernels, usable_cores(), compress=True)
    pages = list(range(blocks_covering(_PROMPT)))
    decoder = Decoder(spec, _NormalWeights(), ops, Capacity(_STEP, 1, _PROMPT, len(pages)))

    def prompt() -> None:
        for start in range(0, _PROMPT, _STEP):
            decoder.queue([ScheduledChunk([*range(start, start + _STEP)], start, pages, 0)])
            ops.run()

    def step() -> None:
        decoder.queue([ScheduledChunk([1], _CONTEXT - 1, pages, 1)])
        decoder.sample([SamplingParams()])

    report(f"{name}, a prompt of {_PROMPT:,}", prompt, _prompt_flops(spec), limits.flops, runs=3)
    multiplied = (own for own in matrices_of(Decoder.tensors(spec)) if own.multiplied)
    # A compressed square has 384 bytes of codes and a 4-byte header, in place of 512 bytes.
    each = 2 * (388 / 512 if ops.compressed_rows() else 1)
    weights = each * sum(own.inputs * own.outputs for own in multiplied)
    kept = sum(layer_bytes(spec, ops.kv_dtype, _CONTEXT))
    report(f"{name}, one user's step", step, weights + kept, limits.bytes)


def main(*names: str) -> None:
    limits = Limits(kernels := runnable_kernels()[0], usable_cores())
    print(f"{kernels}, {usable_cores()} threads\n")
    print("| shape | time | rate | limit | share |\n| --- | --- | --- | --- | --- |")
    for name in names or _SHAPES:
        _measure(name, kernels, limits)


if __name__ == "__main__":
    main(*sys.argv[1:])
