"""A model small enough to run at every start, with weights that are the same on every machine."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from common.engine.runner.decoder import Capacity
from common.kv.blocks import BLOCK_TOKENS
from common.model.quantization.formats import Format, Quantized
from common.model.spec import (
    AttentionSpec,
    LayerSpec,
    Llama3Scaling,
    MlpSpec,
    ModelSpec,
    NormSpec,
    Rope,
)
from common.model.weight_cache import WeightCache

ROPE = Rope(10_000, Llama3Scaling(8, 1, 4, 64))
_LAYER = LayerSpec(AttentionSpec(4, 2, 32, ROPE), MlpSpec(96), NormSpec(1e-5))
SPEC = ModelSpec(256, 64, 320, (_LAYER, _LAYER), _LAYER.norm, tied_embeddings=True)

TOKENS = [position * 37 % SPEC.vocab_size for position in range(300)]  # past an attention segment
PAGES = list(range(SPEC.context // BLOCK_TOKENS))
CAPACITY = Capacity(len(TOKENS), 1, SPEC.context, len(PAGES))


class NoiseWeights:
    """Any tensor that is asked for, made from a hash of its name."""

    identity = "self-test"
    cache: WeightCache | None = None

    def tensor(self, name: str, *shape: int, index: int | None = None) -> NDArray[np.float32]:
        if index is not None:
            return self.tensor(f"{name} {index}", *shape[1:])
        noise = hashlib.shake_128(name.encode()).digest(2 * math.prod(shape))
        return np.asarray(np.frombuffer(noise, "<i2").reshape(shape) / (1 << 15), np.float32)

    def format(self, name: str) -> Format | None:
        return None

    def quantized(self, name: str, *shape: int, rows: slice) -> Quantized:
        raise LookupError(f"{name} is not quantised")
