"""A decoder that queues a step of streams with one call, in place of one for each kernel."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from common.engine.core.cache_groups import Group, kept_window
from common.engine.core.chunk import ScheduledChunk
from common.engine.layers.image_rope import text_positions
from common.engine.layers.stack import legs_of
from common.engine.ops.cuda.batch import BatchPlan, PaddedBatch, PaddedLegs
from common.engine.ops.cuda.ops import CudaOps
from common.engine.ops.interface import Batch, Ops
from common.engine.runner.decoder import Capacity, Decoder
from common.model.spec import ModelSpec
from common.model.weights import Weights

# A step is padded to the next of these, which changes no bit of its own rows.
_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)


class Graph(NamedTuple):
    batches: dict[Group, Batch]
    replay: Callable[[], None]


class GraphDecoder(Decoder):
    ops: CudaOps

    def __init__(self, spec: ModelSpec, weights: Weights, ops: Ops, capacity: Capacity) -> None:
        super().__init__(spec, weights, ops, capacity)
        self.graphs: dict[int, Graph] = {}  # by their rows, in rising order
        self._window = kept_window(spec)

    def capture_graphs(self) -> None:
        """The pages must not move after this."""
        most = min(self.capacity.step_tokens, self._logit_rows)
        sizes = {min(size, most) for size in _SIZES}
        # The largest first, so that the others fit in its memory.
        graphs = [(rows, self._capture(rows)) for rows in sorted(sizes, reverse=True)]
        self.graphs = dict(reversed(graphs))

    def _capture(self, rows: int) -> Graph:
        context, device = self.capacity.context, self.ops.device
        batches: dict[Group, Batch] = {"full": PaddedBatch(rows, context, device)}
        if self._window:
            batches["window"] = PaddedBatch(rows, context, device, self._window)
        if "state" in self.own_pages:
            batches["state"] = PaddedLegs(rows, device)

        def queue() -> None:
            self._space.row_angles = None
            for _ in self._stack.run(
                [ScheduledChunk([0] * rows, 0, [], 0)], batches, all_rows=True
            ):
                pass
            self._queue_head(rows)

        return Graph(batches, self.ops.capture(batches["full"], queue))

    def forward(self, chunks: Sequence[ScheduledChunk]) -> Iterator[int]:
        """Replays a captured pass if one fits the step. That is one call, and yields no layer."""
        if graph := self._filled_graph(chunks):
            self._read_input(chunks)
            self._stack.look_up(chunks)
            graph.replay()
        else:
            yield from super().forward(chunks)

    def _filled_graph(self, chunks: Sequence[ScheduledChunk]) -> Graph | None:
        if any(chunk.logits < len(chunk.tokens) or chunk.features for chunk in chunks):
            return None
        plan = BatchPlan(chunks, causal=True)
        graph = next((own for rows, own in self.graphs.items() if rows >= plan.rows), None)
        if not graph or plan.stream_rows < plan.rows:
            return None
        plans = {"full": plan}
        if self._window:
            in_window = [chunk.in_window_group() for chunk in chunks]
            plans["window"] = BatchPlan(in_window, causal=True, window=self._window)
        for group, batch in graph.batches.items():
            if group == "state":
                batch.fill(legs_of(chunks))
                continue
            if self._rope and any(chunk.tiles for chunk in chunks):
                plans[group].positions = text_positions(chunks)
            batch.fill(plans[group])
        return graph
