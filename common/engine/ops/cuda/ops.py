"""The ops as Triton kernels, with bfloat16 products and a float32 residual.

Only `run`, `rest`, `sample` and `to_numpy` wait for the device.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from common.engine.ops.cuda.attention import Attention, PagedAttention
from common.engine.ops.cuda.batch import DeviceBatch, PaddedBatch, upload_batch
from common.engine.ops.cuda.device import PROGRAM_VALUES, Device
from common.engine.ops.cuda.experts import DeviceExperts
from common.engine.ops.cuda.kernels import rowwise
from common.engine.ops.cuda.pages import DevicePages
from common.engine.ops.cuda.sampling import Sampler
from common.engine.ops.cuda.tiles import TILES, Tile
from common.engine.ops.cuda.weights import DeviceWeight
from common.engine.ops.interface import Draw, Floats, Sample, Span
from common.engine.weights import Matrix, Weights
from common.kv.layout import KvLayout
from common.model.spec import Routing

# In place of every token of a step: each row's is the one that was last sampled for it.
JUST_SAMPLED = -1
_LOADING_THREADS = 4


class CudaOps:
    backend = "cuda"
    reproducible = False  # until the self-test has passed on this card
    out_of_memory: tuple[type[Exception], ...] = (torch.OutOfMemoryError,)

    def __init__(self, device: Device, threads: int, *, int8: bool = False) -> None:
        self.device, self.isa = device, device.isa
        self.kv_dtype = "int8" if int8 else "bfloat16"
        # The self-test may choose others. The second attention is the vision tower's.
        self.tiles: Sequence[Tile] = TILES
        self.attention: Attention = PagedAttention(device)
        self._bidirectional: Attention = PagedAttention(device)
        self._sampler = Sampler(device)
        self._padded_slots: Tensor | None = None  # of the step that is being captured
        self._unmarked: set[tuple[DevicePages, int]] = set()  # layers stored since the last wait
        self._last_mark = device.mark()
        torch.set_num_threads(threads)

    def matrices(self, weights: Weights, wanted: Sequence[Matrix]) -> list[DeviceWeight]:
        with ThreadPoolExecutor(_LOADING_THREADS) as pool:
            return list(pool.map(lambda own: DeviceWeight(own, weights, self.device), wanted))

    def experts(
        self,
        ups: list[DeviceWeight],
        downs: list[DeviceWeight],
        routing: Routing,
        bias: list[float],
        first: int,
    ) -> DeviceExperts:
        return DeviceExperts((ups, downs), routing, bias, first, self.device)

    def constant(self, values: Floats) -> Tensor:
        return torch.tensor(values, device=self.device.where)

    def rows(self, capacity: int, width: int) -> Tensor:
        return torch.empty(capacity, width, device=self.device.where)

    def operand(self, capacity: int, width: int) -> Tensor:
        return torch.empty(capacity, width, dtype=torch.bfloat16, device=self.device.where)

    def pages(self, layout: KvLayout, count: int) -> DevicePages:
        return DevicePages(layout, count, self.device)

    def batch(self, spans: Sequence[Span], *, causal: bool = True) -> DeviceBatch:
        return upload_batch(spans, causal, self.device)

    def capture(self, batch: PaddedBatch, queue: Callable[[], None]) -> Callable[[], None]:
        """Makes a graph of ops on this batch. Only a wait for the device shows that it is done."""

        def queue_padded() -> None:
            self._padded_slots, unmarked = batch.slots, set(self._unmarked)
            try:
                queue()
            finally:
                self._padded_slots, self._unmarked = None, unmarked

        return self.device.capture(queue_padded)

    def _take(self, x: Tensor, rows: list[int]) -> Tensor:
        if rows[0] == JUST_SAMPLED:  # a row whose sampling failed has a negative one
            return x.index_select(0, self._sampler.tokens.clamp(min=0))
        return x.index_select(0, self.device.upload(np.array(rows, np.int64)))

    def embed(self, table: DeviceWeight, tokens: list[int], scale: float, out: Tensor) -> None:
        own = out[: len(tokens)].copy_(self._take(table.values, tokens))
        if scale != 1:
            own *= scale

    def embed_add(self, table: DeviceWeight, tokens: list[int], out: Tensor) -> None:
        out[: len(tokens)].add_(self._take(table.values, tokens))

    def _norm(
        self, x: Tensor, gain: Tensor, eps: float, out: Tensor, rows: int, heads: int
    ) -> None:
        padded = next_power_of_2(gain.shape[1])
        vectors = max(1, PROGRAM_VALUES // padded)
        self.device.launch(
            rowwise.norm,
            (cdiv(rows * heads, vectors),),
            *(x, gain, out, float(eps), rows * heads, x.stride(0)),
            HEADS=heads,
            WIDTH=gain.shape[1],
            CENTRED=len(gain) > 1,
            VECTORS=vectors,
            PADDED=padded,
            num_warps=8,
        )

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float, out: Tensor, rows: int) -> None:
        self._norm(x, gain, eps, out, rows, 1)

    layer_norm = rms_norm  # whose gain has a second row

    def norm_heads(
        self, x: Tensor, gain: Tensor, eps: float, first_column: int, heads: int, rows: int
    ) -> None:
        self._norm(x[:, first_column:], gain, eps, x[:, first_column:], rows, heads)

    def linear(self, x: Tensor, weight: DeviceWeight, out: Tensor, rows: int) -> None:
        weight.multiply(x, out, rows, self.tiles)

    activate = linear  # the kernel rounds to the type of `out`

    def linear_add(self, x: Tensor, weight: DeviceWeight, out: Tensor, rows: int) -> None:
        weight.multiply(x, out, rows, self.tiles, add=True)

    def add_experts(
        self, x: Tensor, scores: Tensor, experts: DeviceExperts, out: Tensor, rows: int
    ) -> None:
        experts.add(experts.terms(x, scores[:rows], self.tiles, self._padded_slots)[1], out)

    def expert_terms(
        self,
        x: Tensor,
        scores: Tensor,
        experts: DeviceExperts,
        chosen: Tensor,
        terms: Tensor,
        rows: int,
    ) -> None:
        chosen[:rows], every = experts.terms(x, scores[:rows], self.tiles)
        is_here = (experts.held.start <= chosen[:rows]) & (chosen[:rows] < experts.held.stop)
        here_first = is_here.flatten().byte().argsort(descending=True, stable=True)
        terms[: len(here_first)] = every.flatten(0, 1)[here_first]

    def to_operand(self, x: Tensor, out: Tensor, rows: int) -> None:
        out[:rows] = x[:rows]

    def to_rows(self, x: Tensor, out: Tensor, rows: int) -> None:
        out[:rows] = x[:rows]

    def rope_and_store(
        self, qkv: Tensor, rope: Tensor, pages: DevicePages, layer: int, batch: DeviceBatch
    ) -> None:
        layout = pages.layout
        heads, padded = qkv.shape[1] // layout.head_dim, next_power_of_2(layout.head_dim)
        vectors = max(1, PROGRAM_VALUES // padded)
        self.device.launch(
            rowwise.rope_and_store,
            (cdiv(batch.rows * heads, vectors),),
            *(qkv, rope, batch.positions, batch.slots, *pages.layers[layer], batch.rows),
            HEADS=heads,
            ROTATED_HEADS=heads if layout.latent else heads - layout.kv_heads,
            STORED_HEADS=pages.heads,
            DIM=layout.head_dim,
            HALF=rope.shape[1] // 2,
            VECTORS=vectors,
            PADDED=padded,
            num_warps=8,
        )
        self._unmarked.add((pages, layer))

    def attend(
        self,
        qkv: Tensor,
        pages: DevicePages,
        layer: int,
        batch: DeviceBatch,
        scale: float,
        window: int,
        out: Tensor,
    ) -> None:
        for call in batch.calls:
            attention = self.attention if call.causal else self._bidirectional
            attention(qkv[call.rows], pages, layer, call, scale, window, out[call.rows])

    def keep_rows(self, x: Tensor, rows: list[int]) -> None:
        if rows and rows[-1] >= len(rows):
            x[: len(rows)] = self._take(x, rows)

    def run(self) -> None:
        """Waits only for what was queued before the last call, so that the device is never idle.

        Whoever reads the rest waits for it: a transfer for an event, and any op in the stream.
        """
        earlier, self._last_mark = self._last_mark, self.device.mark()
        for pages, layer in self._unmarked:
            pages.stored[layer] = self._last_mark
        self._unmarked.clear()
        earlier.synchronize()

    def rest(self) -> None:
        self.device.mark().synchronize()
        self._unmarked.clear()

    def begin_sample(self, logits: Tensor, draws: Sequence[Draw]) -> Callable[[], list[Sample]]:
        """The result waits for the samples, and not for a step that has been queued since."""
        return self._sampler.begin(logits, draws)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[Sample]:
        samples = self.begin_sample(logits, draws)() if draws else []
        self.rest()
        return samples

    def to_numpy(self, x: Tensor, rows: int) -> Floats:
        values = self.device.download(x[:rows])
        self.rest()  # with no rows, nothing has waited
        return values

    def from_numpy(self, values: Floats, out: Tensor, first_row: int = 0) -> None:
        out[first_row : first_row + len(values)] = self.device.upload(values)
