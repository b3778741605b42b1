"""Runs new weights on a few tokens, with pages and buffers of their own."""

from collections.abc import Iterator

import numpy as np

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.wide_pool import WIDE_PAGES
from common.engine.layers.parameters import Parameters
from common.engine.runner.decoder import Capacity, Decoder
from common.model.spec import ModelSpec

TRIAL = "trial"

_TOKENS = 2
_SLICES = 4  # so that a stream waits for only this part of a pass


def trial_decoder(serving: Decoder, spec: ModelSpec, parameters: list[Parameters]) -> Decoder:
    decoder = serving.apart(spec, parameters, Capacity(_TOKENS, 1, _TOKENS, WIDE_PAGES))
    decoder.version_name = TRIAL
    return decoder


class Trial:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self.is_finite = decoder, False

    def run(self) -> Iterator[None]:
        """Side work for the step loop."""
        decoder, layers = self._decoder, -(-len(self._decoder.spec.layers) // _SLICES)
        chunk = ScheduledChunk(list(range(1, _TOKENS + 1)), 0, list(range(WIDE_PAGES)), _TOKENS)
        for done, _ in enumerate(decoder.forward([chunk]), 1):
            if done % layers == 0 and decoder.can_abandon:  # a group's step has no pauses
                decoder.ops.run()
                yield
        self.is_finite = bool(np.isfinite(decoder.ops.to_numpy(decoder.logits, _TOKENS)).all())
