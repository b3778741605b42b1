"""A decoder that queues a short step with one call, in place of one for each kernel."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from common.engine.core.cache_groups import Group, kept_window
from common.engine.core.chunk import ScheduledChunk, logit_rows
from common.engine.layers.adapters import adapter_runs
from common.engine.layers.image_rope import text_positions
from common.engine.layers.parameters import Parameters
from common.engine.layers.stack import legs_of
from common.engine.ops.cuda.adapters import PaddedTiles
from common.engine.ops.cuda.batch import BatchPlan, PaddedBatch, PaddedLegs, Room
from common.engine.ops.cuda.ops import CudaOps
from common.engine.ops.interface import AdapterRun, Batch
from common.engine.runner.decoder import Decoder

# A step is padded to the next of these, which changes no bit of its own rows.
_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_LEAST_MIXED_ROWS = 32
# Each unused place costs a few idle programs in every layer.
_MIXED_STREAMS, _MIXED_PROMPTS = 128, 4


class Graph(NamedTuple):
    room: Room
    batches: dict[Group, Batch]
    replay: Callable[[], None]
    adapters: PaddedTiles | None = None


class GraphDecoder(Decoder):
    ops: CudaOps

    working_bytes = 0  # that its largest step needs beside the weights and the pages

    def _build(self, parameters: list[Parameters]) -> None:
        super()._build(parameters)
        # Both are by their rows, in rising order. The first are for steps of streams, and end with
        # the head. The second also take prompts, and end with the layers.
        self.graphs: dict[int, Graph] = {}
        self.mixed_graphs: dict[int, Graph] = {}
        # A room's graph with adapters is captured when a step first needs it.
        self._adapted_graphs: dict[Room, Graph] = {}
        self._window = kept_window(self.spec)

    def unload(self) -> None:
        super().unload()
        self.graphs, self.mixed_graphs, self._adapted_graphs = {}, {}, {}

    def capture_graphs(self) -> None:
        """The pages must not move after this."""
        for _ in self.capture_in_turn():
            pass

    def capture_in_turn(self) -> Iterator[None]:
        """Yields after each graph. It writes to no page, so other steps may run meanwhile."""
        most = self.capacity.step_tokens
        rooms = {Room(rows, rows) for rows in (min(own, most, self._logit_rows) for own in _SIZES)}
        if self.ops.attention is self.ops.own_attention:  # flash-attn takes no padded prompts
            sizes = (min(own, most) for own in _SIZES if own >= _LEAST_MIXED_ROWS)
            streams = min(_MIXED_STREAMS, self._logit_rows)
            rooms |= {Room(rows, min(rows, streams), _MIXED_PROMPTS) for rows in sizes}
        # The largest first, so that the others fit in its memory.
        graphs: list[Graph] = []
        for room in sorted(rooms, reverse=True):
            graphs.insert(0, self._capture(room))
            yield
        self.graphs = {own.room.rows: own for own in graphs if not own.room.prompts}
        self.mixed_graphs = {own.room.rows: own for own in graphs if own.room.prompts}

    def _capture(self, room: Room, adapters: PaddedTiles | None = None) -> Graph:
        context, device = self.capacity.context, self.ops.device
        batches: dict[Group, Batch] = {"full": PaddedBatch(room, context, device)}
        if self._window:
            batches["window"] = PaddedBatch(room, context, device, self._window)
        if "state" in self.own_pages:
            batches["state"] = PaddedLegs(room, device)

        def queue() -> None:
            self._space.row_angles, chunk = None, ScheduledChunk([0] * room.rows, 0, [], 0)
            self.adapters.begin_any(adapters and adapters.tiles)
            for _ in self._stack.run([chunk], batches, all_rows=True):
                pass
            if not room.prompts:
                self._queue_head(room.rows)

        return Graph(room, batches, self.ops.capture(batches["full"], queue), adapters)

    def forward(self, chunks: Sequence[ScheduledChunk]) -> Iterator[int]:
        """Replays a captured pass if one fits the step. That queues all its layers at once."""
        if not (graph := self._filled_graph(chunks)):
            yield from super().forward(chunks)
            return
        self._read_input(chunks)
        self._stack.look_up(chunks)
        graph.replay()
        if graph.room.prompts:
            self.ops.keep_rows(self._space.residual, wanted := logit_rows(chunks))
            self._queue_head(len(wanted))
            yield self.layout.pieces - 1

    def _filled_graph(self, chunks: Sequence[ScheduledChunk]) -> Graph | None:
        counts = [len(chunk.tokens) for chunk in chunks]
        if sum(counts) > _SIZES[-1] or any(chunk.features for chunk in chunks):
            return None
        plan, wants_all = BatchPlan(chunks, causal=True), counts == [own.logits for own in chunks]
        graphs = chain(self.graphs.values() if wants_all else (), self.mixed_graphs.values())
        if not (graph := next((own for own in graphs if own.room.holds(plan)), None)):
            return None
        if runs := adapter_runs(chunks):
            graph = self._adapted_graph(graph.room, runs)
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

    def _adapted_graph(self, room: Room, runs: list[AdapterRun]) -> Graph:
        if room not in self._adapted_graphs:
            tiles = PaddedTiles(room.rows, room.streams + room.prompts, self.ops.device)
            self._adapted_graphs[room] = self._capture(room, tiles)
        graph = self._adapted_graphs[room]
        assert graph.adapters
        graph.adapters.fill(runs)
        return graph
