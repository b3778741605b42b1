"""Arithmetic on embeddings that routers and workers both do, with the same bits on any machine."""

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]


def unit_length(vectors: Vectors) -> Vectors:
    wide = vectors.astype(np.float64)
    lengths = np.sqrt((wide * wide).cumsum(-1)[:, -1:])  # `sum` promises no order
    scaled: Vectors = (wide / np.maximum(lengths, 1e-12)).astype(np.float32)
    return scaled
