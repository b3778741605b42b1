"""Runs new weights on a few tokens, with pages and buffers of their own."""

from collections.abc import Iterator

import numpy as np

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.wide_pool import WIDE_PAGES
from common.engine.layers.parameters import Parameters
from common.engine.ops.interface import Ops
from common.engine.runner.decoder import Capacity, Decoder
from common.model.spec import ModelSpec

_TOKENS = 2
_SLICES = 4  # so that a stream waits for only this part of a pass


class Trial:
    def __init__(self, spec: ModelSpec, parameters: list[Parameters], ops: Ops) -> None:
        self._decoder = Decoder(spec, parameters, ops, Capacity(_TOKENS, 1, _TOKENS, WIDE_PAGES))
        self.is_finite = False

    def run(self) -> Iterator[None]:
        """Side work for the step loop."""
        decoder, layers = self._decoder, -(-len(self._decoder.spec.layers) // _SLICES)
        chunk = ScheduledChunk(list(range(1, _TOKENS + 1)), 0, list(range(WIDE_PAGES)), _TOKENS)
        for done, _ in enumerate(decoder.forward([chunk]), 1):
            if done % layers == 0:
                decoder.ops.run()
                yield
        self.is_finite = bool(np.isfinite(decoder.ops.to_numpy(decoder.logits, _TOKENS)).all())
