"""What LoRA adapters cost: python -m benchmarks.adapters [MODEL] [FLAG OF `serve` ...]

MODEL must have Llama's layers. The adapters have random weights in all seven projections of each.
The base and the adapters take turns on one cluster, so that a slow moment hits both.
"""

import argparse
import json
import random
import secrets
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import kvrelay
from benchmarks.serving import serving
from common.model.lookup import find_model

_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_USERS, _ADAPTERS, _RANK = 16, 8, 16
_PROMPT_TOKENS = 32
_QUIET_SECONDS = 3.0  # of a stream, before each load

Span = tuple[float, float]


def _save_adapter(config: dict[str, Any], folder: Path, seed: int) -> Path:
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {  # outputs and inputs
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (wide, hidden),
        "mlp.up_proj": (wide, hidden),
        "mlp.down_proj": (hidden, wide),
    }
    chance, tensors = np.random.default_rng(seed), {}
    for layer in range(config["num_hidden_layers"]):
        for module, (outputs, inputs) in shapes.items():
            for side, shape in (("A", (_RANK, inputs)), ("B", (outputs, _RANK))):
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{side}.weight"
                tensors[name] = 0.01 * chance.standard_normal(shape, np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    options = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 2 * _RANK}
    (folder / "adapter_config.json").write_text(json.dumps(options))
    return folder


def _prompt() -> list[int]:
    return random.choices(range(256), k=_PROMPT_TOKENS)


def _tokens_per_second(client: kvrelay.Client, models: list[str], max_tokens: int) -> float:
    def ask(model: str) -> None:
        salt = secrets.token_hex(8)
        reply = client.generate(
            _prompt(), model=model, max_tokens=max_tokens, ignore_eos=True, cache_salt=salt
        )
        assert not reply.trace.fallbacks, reply.trace
        assert ("." in reply.system_fingerprint) == bool(model)

    began = time.perf_counter()
    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(ask, models))
    return len(models) * max_tokens / (time.perf_counter() - began)


def _compare_rates(client: kvrelay.Client, names: list[str], rounds: int, max_tokens: int) -> None:
    loads = {"base": [""] * _USERS, "adapters": names * (_USERS // len(names))}
    rates: dict[str, list[float]] = {kind: [] for kind in loads}
    for models in loads.values():
        _tokens_per_second(client, models, 4)
    for number in range(rounds):
        for kind in reversed(loads) if number % 2 else loads:
            rates[kind].append(_tokens_per_second(client, loads[kind], max_tokens))
    base, adapted = map(statistics.median, rates.values())
    print(f"| {_USERS} users on the base model | {base:.1f} tokens a second |")
    print(
        f"| {_USERS} users on {len(names)} rank-{_RANK} adapters | {adapted:.1f} tokens a second, "
        f"{adapted / base:.2f} times the base |"
    )


def _load(client: kvrelay.Client, folder: Path) -> Span:
    began = time.perf_counter()
    client.load_lora_adapter(folder.name, folder)
    return began, time.perf_counter()


def _stream(client: kvrelay.Client, stop: threading.Event) -> list[Span]:
    """The gaps between the tokens of one reply after another, until it is stopped."""
    gaps: list[Span] = []
    while not stop.is_set():
        times = []
        with closing(client.stream(_prompt(), max_tokens=1024, ignore_eos=True)) as chunks:
            for _ in chunks:
                times.append(time.perf_counter())
                if stop.is_set():
                    break
        gaps += pairwise(times)
    return gaps


def _load_beside_a_stream(client: kvrelay.Client, folders: list[Path]) -> None:
    stop, loads = threading.Event(), []
    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(_stream, client, stop)
        try:
            for folder in folders:
                time.sleep(_QUIET_SECONDS)
                loads.append(_load(client, folder))
        finally:
            stop.set()
    usual, during = list[float](), list[float]()
    for start, end in streaming.result():
        overlaps = any(start < ended and began < end for began, ended in loads)
        (during if overlaps else usual).append(1000 * (end - start))
    p99 = statistics.quantiles(usual, n=100, method="inclusive")[-1]
    print(f"| loading one beside a stream | {_seconds(loads)} |")
    print(
        f"| the stream's longest gap meanwhile | {max(during):.1f} ms, {max(during) / p99:.1f} "
        f"times its usual p99 of {p99:.1f} ms |"
    )


def _seconds(spans: list[Span]) -> str:
    seconds = [end - start for start, end in spans]
    return f"{statistics.median(seconds):.2f} s; at most {max(seconds):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-tokens", type=int, default=128)
    asked, flags = parser.parse_known_args()
    config = find_model(asked.model, None, weights=False).json("config.json")
    options = ("--kv-cache-memory=512MiB", "--store-memory=256MiB", *flags)
    with tempfile.TemporaryDirectory() as root:
        folders = [_save_adapter(config, Path(root, f"lora-{n}"), n) for n in range(2 * _ADAPTERS)]
        served, later = folders[:_ADAPTERS], folders[_ADAPTERS:]
        with serving(asked.model, *options, "--allowed-lora-paths", root) as client:
            print("| measure | result |")
            loads = [_load(client, folder) for folder in served]
            print(f"| loading one on an idle cluster | {_seconds(loads)} |")
            _compare_rates(client, [own.name for own in served], asked.rounds, asked.max_tokens)
            _load_beside_a_stream(client, later)


if __name__ == "__main__":
    main()
