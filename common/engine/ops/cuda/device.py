"""The device that holds the tensors: its CUDA streams, its memory, and copies to and from it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from common.machine.limits import available_memory

Event = Any

PROGRAM_VALUES = 2048  # how many values one program of an elementwise kernel handles


class Memory(NamedTuple):
    total: int
    free: int
    held: int  # reserved by this process's allocator
    working: int  # the peak reserved beyond `held`, since the last call of `memory`


class Device:
    """torch's CPU device, where Triton's interpreter runs the kernels and nothing is queued."""

    name, isa = "torch's CPU device", "portable"
    # The number of multiprocessors, and the bytes of shared memory that one program may use.
    processors, shared_bytes = 1, 1 << 20
    sampled_rows = 64  # by one program, since the interpreter's cost is per program
    has_tma = True  # whether a tile of a matrix can be copied by one instruction
    early: Mapping[str, bool] = {}  # the options of a kernel that takes `EARLY`; see overlap.py

    def __init__(self, where: str = "cpu") -> None:
        self.where = torch.device(where)
        self._api: Any = torch.cuda if self.where.type == "cuda" else torch.cpu
        self._side_stream = self._api.Stream(priority=-1)  # its short kernels go first
        self._upload_stream = self._api.Stream()

    def staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Pinned host memory, which the device can copy to and from asynchronously."""
        return torch.empty(shape, dtype=dtype, pin_memory=self.where.type == "cuda")

    def upload(self, values: NDArray[Any]) -> Tensor:
        """Copies to the device through pinned memory, so the host waits for no queued work."""
        staged = self.staging(values.shape, getattr(torch, values.dtype.name))
        staged.numpy()[...] = values
        return staged.to(self.where, non_blocking=True)

    def begin_download(self, values: Tensor) -> Callable[[], NDArray[Any]]:
        """Queues a copy to the host, and returns a function that waits for the values.

        That function waits for the work now queued on the current stream, and for nothing later.
        """
        staged = self.staging(values.shape, values.dtype).copy_(values, non_blocking=True)
        copied = self.record_event()

        def result() -> NDArray[Any]:
            copied.synchronize()
            return staged.numpy().copy()  # pinned memory is too scarce to hand out

        return result

    def download(self, values: Tensor) -> NDArray[Any]:
        return self.begin_download(values)()

    def record_event(self) -> Event:
        """An event that completes when the work now queued on the current stream is done."""
        event = self._api.Event()
        event.record()
        return event

    def upload_aside(self, staged: Tensor, target: Tensor) -> Event:
        """Queues a copy from pinned memory, behind no kernel. Returns the event of its end."""
        with self._api.stream(self._upload_stream):
            target.copy_(staged, non_blocking=True)
            return self.record_event()

    @contextmanager
    def on_side_stream(self, after: Iterable[Event] = ()) -> Iterator[None]:
        """Queues the block's work beside the step being computed, but after these events."""
        with self._api.stream(self._side_stream):
            for event in after:
                event.wait()
            yield

    def adapt_to(self, major_capability: int) -> None:
        self.sampled_rows, self.has_tma = 1, major_capability >= 9
        self.early = {"EARLY": True, "launch_pdl": True} if major_capability >= 9 else {}

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        with np.errstate(all="ignore"):  # masked lanes may overflow, as they do on a GPU
            kernel[grid](*arguments, **constants)

    def capture(self, queue: Callable[[], None]) -> Callable[[], None]:
        """Returns a cheaper way to queue the same kernels, on the same memory, again and again."""
        return queue

    def memory(self) -> Memory:
        available = available_memory()
        return Memory(available, available, 0, 0)


class Card(Device):
    """The first GPU that the process can see. CUDA makes it every thread's default device."""

    def __init__(self) -> None:
        super().__init__("cuda:0")
        self.name = torch.cuda.get_device_name()
        self.isa = "sm{}{}".format(*torch.cuda.get_device_capability())
        card: Any = torch.cuda.get_device_properties(self.where)
        self.processors = card.multi_processor_count
        self.shared_bytes = card.shared_memory_per_block_optin
        self.adapt_to(card.major)
        self._graph_memory = torch.cuda.graph_pool_handle()

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        # FMA fusion is off because the compiler would fuse in one tile shape and not in another.
        kernel[grid](*arguments, **constants, enable_fp_fusion=False)

    def capture(self, queue: Callable[[], None]) -> Callable[[], None]:
        queue()  # a first run compiles and loads the kernels, which a capture cannot do
        graph = torch.cuda.CUDAGraph()
        # Other threads query the card's memory during a capture, which the default mode forbids.
        with torch.cuda.graph(graph, self._graph_memory, capture_error_mode="thread_local"):
            queue()
        return graph.replay

    def memory(self) -> Memory:
        peak = torch.cuda.max_memory_reserved()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        (free, total), held = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
        return Memory(total, free, held, peak - held)
