"""When each recent request's layers were pushed and pulled, on the store's one clock."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from kvrelay.v1.cluster_pb2 import FrameBurst

_REQUESTS_KEPT = 512
# Frames within this share of a request's age make one burst, so a long request has few bursts.
_RESOLUTION = 1 / 40


@dataclass(slots=True)
class _Burst:
    began: float
    ended: float
    size: int = 0
    layers: int = 0  # a bit for each layer


class _Timeline:
    def __init__(self) -> None:
        self.origin = time.monotonic()
        self.bursts: dict[str, list[_Burst]] = {"push": [], "pull": []}


class TransferLog:
    def __init__(self) -> None:
        self._timelines: OrderedDict[str, _Timeline] = OrderedDict()

    def open(self, request_key: str) -> None:
        self._timelines[request_key] = _Timeline()
        if len(self._timelines) > _REQUESTS_KEPT:
            self._timelines.popitem(last=False)

    def note(self, request_key: str, direction: str, layers: int, size: int) -> None:
        """`layers` has a bit for each layer."""
        if (timeline := self._timelines.get(request_key)) is None:
            return
        age, bursts = time.monotonic() - timeline.origin, timeline.bursts[direction]
        if not bursts or age - bursts[-1].began > age * _RESOLUTION:
            bursts.append(_Burst(age, age))
        burst = bursts[-1]
        burst.ended, burst.size = age, burst.size + size
        burst.layers |= layers

    def bursts(self, request_key: str) -> Iterator[FrameBurst]:
        timeline = self._timelines.get(request_key)
        for direction, bursts in timeline.bursts.items() if timeline else ():
            for burst in bursts:
                layers = [n for n in range(burst.layers.bit_length()) if burst.layers >> n & 1]
                yield FrameBurst(
                    direction=direction, ms=burst.ended * 1000, bytes=burst.size, layers=layers
                )
