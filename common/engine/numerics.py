"""A self-test whose digest names a back end's arithmetic."""

import hashlib
import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from common.engine.decoder import Capacity, Decoder
from common.engine.ops.interface import Draw, Ops, Shaping, Span
from common.engine.weight_cache import WeightCache
from common.model.spec import Experts, Llama3Scaling, ModelSpec, Rope, Routing

_SPEC = ModelSpec(
    vocab_size=256,
    hidden_size=64,
    mlp_size=96,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=32,
    context=320,
    norm_eps=1e-5,
    rope=Rope(10_000, Llama3Scaling(8, 1, 4, 64)),
    tied_embeddings=True,
)

_UNUSUAL_SPEC = replace(
    _SPEC,
    layer_norm=True,
    gelu=True,
    qkv_bias=True,
    qk_norm=True,
    windows=(40, 0),
    residual_scale=0.3,
    experts=Experts(4, 32, Routing(2), dense_layers=(0,)),
)


class NoiseWeights:
    identity = "self-test"
    cache: WeightCache | None = None

    def tensor(self, name: str, *shape: int, index: int | None = None) -> NDArray[np.float32]:
        noise = hashlib.shake_128(name.encode()).digest(2 * math.prod(shape))
        return np.asarray(np.frombuffer(noise, "<i2").reshape(shape) / (1 << 15), np.float32)


def numerics_digest(ops: Ops) -> str:
    both = "".join(_digest_of(spec, ops) for spec in (_SPEC, _UNUSUAL_SPEC))
    return hashlib.sha256(both.encode()).hexdigest()[:16]


def _digest_of(spec: ModelSpec, ops: Ops) -> str:
    """Runs a tiny model past one attention segment, then samples from it in several ways."""
    pages = list(range(spec.context // 16))
    decoder = Decoder(spec, NoiseWeights(), ops, Capacity(300, 1, spec.context, len(pages)))
    digest = hashlib.sha256(f"{ops.backend} {ops.kv_dtype}".encode())
    tokens, start = [position * 37 % 256 for position in range(300)], 0
    shaping = Shaping([(9, 1.5)], np.array(tokens, np.int32), 200, 1.3, 0.2, 0.4, b"\x7b" * 32)
    for draw in (
        Draw(0, 0, 1, 0, 3),
        Draw(3, 40, 1, 0.6, 0),
        Draw(5, 0, 0.9, 0.8, 0, [7]),
        Draw(4, 0, 1, 0.7, 0, min_p=0.05, shaping=shaping),
    ):
        decoder.queue([Span(tokens, start, pages, 1)])
        digest.update(ops.to_numpy(decoder.logits, 1).tobytes())
        (sample,) = ops.sample(decoder.logits, [draw])
        digest.update(repr(tuple(sample)).encode())
        tokens, start = [sample.token], start + len(tokens)
    return digest.hexdigest()
