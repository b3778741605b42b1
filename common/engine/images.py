"""Images' part in the step loop: tiles are encoded between steps, and their rows join chunks."""

from collections.abc import Iterator

from common.engine.core.chunk import Array
from common.engine.core.scheduler import Scheduler
from common.engine.core.seams import StepPlugin
from common.engine.core.sequence import ScheduledSequence, Sequence, Step
from common.engine.runner.vision_encoder import VisionEncoder
from common.kv.tiles import Tile


class ImageFeatures(StepPlugin):
    def __init__(self, encoder: VisionEncoder | None = None) -> None:
        """`encoder` is for sequences that have no version."""
        self._encoder, self.encoded = encoder, 0

    def encode(self, sequence: Sequence, tile: Tile) -> Iterator[None]:
        """Side work for the step loop, which gives the sequence this tile's features."""
        encoder = sequence.version.vision_encoder if sequence.version else self._encoder
        assert encoder
        before = encoder.encoded
        sequence.features[tile.digest] = yield from encoder.encode(tile)
        self.encoded += encoder.encoded - before

    def before_step(self, step: Step, scheduler: Scheduler) -> None:
        for scheduled in step:
            if scheduled.sequence.tiles:
                scheduled.features = tuple(self._features_within(scheduled))

    def _features_within(self, scheduled: ScheduledSequence) -> Iterator[tuple[int, Array]]:
        sequence = scheduled.sequence
        for tile in sequence.tiles:
            first = max(tile.start, sequence.computed)
            end = min(tile.span.end, sequence.computed + scheduled.count)
            if first < end:
                yield first, sequence.features[tile.digest][first - tile.start : end - tile.start]
