"""A decoder that queues a step of streams with one call, in place of one for each kernel."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from common.engine.core.chunk import ScheduledChunk
from common.engine.ops.cuda.batch import BatchPlan, PaddedBatch
from common.engine.ops.cuda.ops import CudaOps
from common.engine.ops.interface import Ops
from common.engine.runner.decoder import Capacity, Decoder
from common.model.spec import ModelSpec
from common.model.weights import Weights

# A step is padded to the next of these, which changes no bit of its own rows.
_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class Graph(NamedTuple):
    batch: PaddedBatch
    replay: Callable[[], None]


class GraphDecoder(Decoder):
    ops: CudaOps

    def __init__(self, spec: ModelSpec, weights: Weights, ops: Ops, capacity: Capacity) -> None:
        super().__init__(spec, weights, ops, capacity)
        self.graphs: dict[int, Graph] = {}  # by their rows, in rising order

    def capture_graphs(self) -> None:
        """The pages must not move after this."""
        most = min(self.capacity.step_tokens, self._logit_rows)
        sizes = {min(size, most) for size in _SIZES}
        # The largest first, so that the others fit in its memory.
        graphs = [(rows, self._capture(rows)) for rows in sorted(sizes, reverse=True)]
        self.graphs = dict(reversed(graphs))

    def _capture(self, rows: int) -> Graph:
        batch = PaddedBatch(rows, self.capacity.context, self.ops.device)

        def queue() -> None:
            for _ in self._stack.forward([ScheduledChunk([0] * rows, 0, [], rows)], batch):
                pass
            self._queue_head(rows)

        return Graph(batch, self.ops.capture(batch, queue))

    def forward(self, chunks: Sequence[ScheduledChunk]) -> Iterator[int]:
        """Replays a captured pass if one fits the step. That is one call, and yields no layer."""
        if all(chunk.logits == len(chunk.tokens) for chunk in chunks):
            plan = BatchPlan(chunks, causal=True)
            graph = next((own for rows, own in self.graphs.items() if rows >= plan.rows), None)
            if graph and plan.streams == len(chunks):
                self._read_input(chunks)
                graph.batch.fill(plan)
                graph.replay()
                return
        yield from super().forward(chunks)
