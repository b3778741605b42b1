"""Sampling with the native sampler's results."""

from collections.abc import Callable, Sequence

from torch import Size, Tensor

from common.engine.core.sampling import Sample, SamplingParams
from common.engine.ops.cuda.device import Device
from common.engine.ops.cuda.sampling import Sampler
from common.engine.ops.interface import Ops


class HostSampler(Sampler):
    """Brings the logits to the host, unless the step needs only their maxima, which are exact."""

    def __init__(self, device: Device, native: Ops) -> None:
        super().__init__(device)
        self._native = native
        self._rows, self._shape = native.rows(1, 1), Size((1, 1))  # kept from step to step

    def begin(self, logits: Tensor, params: Sequence[SamplingParams]) -> Callable[[], list[Sample]]:
        if not any(row.temperature or row.top_logprobs >= 0 or row.adjustments for row in params):
            return super().begin(logits, params)
        if self._shape != logits.shape:
            self._rows, self._shape = self._native.rows(*logits.shape), logits.shape
        wanted = logits[: len(params)]
        staged = self._device.staging(wanted.shape, wanted.dtype).copy_(wanted)
        self._native.from_numpy(staged.numpy(), self._rows)
        self._native.keep_rows(self._rows, [])  # the native ops claim their threads only for an op
        samples = self._native.sample(self._rows, params)
        self.tokens = self._upload([sample.token for sample in samples])
        return lambda: samples
