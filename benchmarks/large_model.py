"""The memory that a 4-bit 8B model takes: python -m benchmarks.large_model FOLDER

It writes a GGUF file of Llama 3's shape and random weights into FOLDER, which needs 10 GB free.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import psutil

from benchmarks.serving import random_prompt, serving
from common.cluster.settings import DEFAULT_MODEL

_LAYERS, _HIDDEN, _MLP, _KV, _VOCABULARY = 32, 4096, 14_336, 1024, 128_256
_KV_MEMORY = 256 << 20  # for each of the two workers, and for the store
_Q4, _Q6 = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K


def _matrices() -> Iterator[tuple[str, int, int, gguf.GGMLQuantizationType]]:
    """As in Q4_K_M, the head and half of the values and down matrices have 6 bits."""
    yield "token_embd", _VOCABULARY, _HIDDEN, _Q4
    yield "output", _VOCABULARY, _HIDDEN, _Q6
    for layer in range(_LAYERS):
        finer = _Q6 if layer % 2 else _Q4
        for name, outputs, inputs, kind in (
            *(("attn_q", _HIDDEN, _HIDDEN, _Q4), ("attn_output", _HIDDEN, _HIDDEN, _Q4)),
            *(("attn_k", _KV, _HIDDEN, _Q4), ("attn_v", _KV, _HIDDEN, finer)),
            *(("ffn_gate", _MLP, _HIDDEN, _Q4), ("ffn_up", _MLP, _HIDDEN, _Q4)),
            ("ffn_down", _HIDDEN, _MLP, finer),
        ):
            yield f"blk.{layer}.{name}", outputs, inputs, kind


def _write(path: Path) -> None:
    writer, noise = gguf.GGUFWriter(path, "llama", use_temp_file=True), np.random.default_rng(0)
    writer.add_block_count(_LAYERS)
    writer.add_context_length(8192)
    writer.add_embedding_length(_HIDDEN)
    writer.add_feed_forward_length(_MLP)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    norms = (f"blk.{layer}.{name}" for layer in range(_LAYERS) for name in ("attn", "ffn"))
    for name in ("output", *norms):
        writer.add_tensor(f"{name}_norm.weight", np.ones(_HIDDEN, np.float32))
    for name, outputs, inputs, kind in _matrices():
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = noise.integers(0, 256, (outputs * inputs // block, block_bytes), np.uint8)
        floats = blocks[:, :4] if kind == _Q4 else blocks[:, -2:]
        floats.view(np.float16)[:] = (1e-4, 7.5e-4) if kind == _Q4 else 2e-5
        writer.add_tensor(f"{name}.weight", blocks.reshape(outputs, -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _watch(samples: list[int], done: threading.Event) -> None:
    """Samples the cluster's PSS, which counts a page that processes share once."""
    while not done.wait(0.5):
        with suppress(psutil.Error):
            children = psutil.Process().children(recursive=True)
            samples.append(sum(child.memory_full_info().pss for child in children))


def main(folder: str) -> None:
    if not (path := Path(folder, "random-8b.gguf")).exists():
        _write(path)
    flags = (f"--kv-cache-memory={_KV_MEMORY}", f"--store-memory={_KV_MEMORY}")
    samples: list[int] = []
    threading.Thread(target=_watch, args=(samples, done := threading.Event()), daemon=True).start()
    began = time.perf_counter()
    with serving(path, *flags, "--tokenizer", DEFAULT_MODEL, "--cache-dir", folder) as client:
        print(f"a file of {path.stat().st_size / 1e9:.2f} GB")
        print(f"ready in {time.perf_counter() - began:.0f} s")
        chunks = client.stream(random_prompt(300), max_tokens=33, ignore_eos=True)
        times = [time.perf_counter() for _ in chunks]
        done.set()
    print(f"{32 / (times[-1] - times[0]):.1f} tokens a second")
    print(f"at most {(max(samples) - 3 * _KV_MEMORY) / 1e9:.2f} GB beyond the KV")


if __name__ == "__main__":
    main(*sys.argv[1:])
