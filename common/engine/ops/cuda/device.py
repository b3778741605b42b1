"""Where the tensors are: its streams, its memory, and the ways there and back."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.machine.limits import available_memory

Event = Any

PROGRAM_VALUES = 2048  # what one program of an elementwise kernel takes on


class Memory(NamedTuple):
    total: int
    free: int
    held: int  # by this process
    working: int  # the most that it has held besides, since it last asked


class Device:
    """torch's CPU device, where Triton's interpreter runs the kernels and nothing is queued."""

    name, isa = "torch's CPU device", "portable"
    processors, shared_bytes = 1, 1 << 20  # how many multiprocessors, and what a program may use

    def __init__(self, where: str = "cpu") -> None:
        self.where = torch.device(where)
        self._api: Any = torch.cuda if self.where.type == "cuda" else torch.cpu
        self._side_stream = self._api.Stream()

    def staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory that the device can copy to and from by itself."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.where.type == "cuda")

    def upload(self, values: NDArray[Any]) -> Tensor:
        """Does not wait for what is queued, as a copy from ordinary memory would."""
        staged = self.staging(values.shape, getattr(torch, values.dtype.name))
        staged.numpy()[...] = values
        return staged.to(self.where, non_blocking=True)

    def begin_download(self, values: Tensor) -> Callable[[], NDArray[Any]]:
        """The result waits for what is queued on the current stream now, and for nothing later."""
        staged = self.staging(values.shape, values.dtype).copy_(values, non_blocking=True)
        copied = self.mark()

        def result() -> NDArray[Any]:
            copied.synchronize()
            return staged.numpy().copy()  # pinned memory is too scarce to hand out

        return result

    def download(self, values: Tensor) -> NDArray[Any]:
        return self.begin_download(values)()

    def mark(self) -> Event:
        """Happens when all that is now queued on the current stream is done."""
        event = self._api.Event()
        event.record()
        return event

    @contextmanager
    def aside(self, after: Iterable[Event] = ()) -> Iterator[None]:
        """Queues on the side stream, behind these events, and waits for that work alone."""
        with self._api.stream(self._side_stream):
            for event in after:
                event.wait()
            yield
            self.mark().synchronize()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        with np.errstate(all="ignore"):  # a card, too, computes on the lanes that are masked
            kernel[grid](*arguments, **constants)

    def capture(self, queue: Callable[[], None]) -> Callable[[], None]:
        """Returns a cheaper way to queue the same kernels, on the same memory, again and again."""
        return queue

    def memory(self) -> Memory:
        available = available_memory()
        return Memory(available, available, 0, 0)


class Card(Device):
    """The first GPU that the process can see, which is every thread's current one."""

    def __init__(self) -> None:
        super().__init__("cuda:0")
        self.name = torch.cuda.get_device_name()
        self.isa = "sm{}{}".format(*torch.cuda.get_device_capability())
        card: Any = torch.cuda.get_device_properties(self.where)
        self.processors = card.multi_processor_count
        self.shared_bytes = card.shared_memory_per_block_optin
        self._graph_memory = torch.cuda.graph_pool_handle()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        # Left to itself, the compiler fuses a multiply and an add in one shape and not in another.
        kernel[grid](*arguments, **constants, enable_fp_fusion=False)

    def capture(self, queue: Callable[[], None]) -> Callable[[], None]:
        queue()  # compiles and loads its kernels, which cannot be done in a capture
        graph = torch.cuda.CUDAGraph()
        # Other threads ask the card about its memory meanwhile.
        with torch.cuda.graph(graph, self._graph_memory, capture_error_mode="thread_local"):
            queue()
        return graph.replay

    def memory(self) -> Memory:
        peak = torch.cuda.max_memory_reserved()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        (free, total), held = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
        return Memory(total, free, held, peak - held)
