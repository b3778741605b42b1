"""Sampling with the native sampler's results."""

from collections.abc import Callable, Sequence

from torch import Tensor

from common.engine.core.sampling import Sample, SamplingParams
from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.sampling import Sampler
from common.engine.ops.interface import Ops


class HostSampler(Sampler):
    """Brings the logits to the host, unless the step needs only their maxima, which are exact."""

    def __init__(self, device: Device, native: Ops) -> None:
        super().__init__(device)
        self._native = native

    def begin(self, logits: Tensor, params: Sequence[SamplingParams]) -> Callable[[], list[Sample]]:
        if not any(row.temperature or row.top_logprobs >= 0 or row.adjustments for row in params):
            return super().begin(logits, params)
        on_host = self._native.constant(self._device.download(logits[: len(params)]))
        samples = self._native.sample(on_host, params)
        self.tokens = self._upload([sample.token for sample in samples])
        return lambda: samples
