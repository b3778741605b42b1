"""One version of a model's weights, of which an engine may run several."""

from dataclasses import dataclass
from typing import Any

from common.engine.runner.decoder import Decoder
from common.engine.runner.vision_encoder import VisionEncoder


@dataclass(eq=False)
class Version:
    """All that has weights of its own. Every version's decoder has the same pages."""

    decoder: Decoder
    vision_encoder: VisionEncoder | None = None
    head: Any = None  # a draft Head, which reads the decoder's embeddings

    def unload(self) -> None:
        """Frees the weights, whoever still refers to this. No step may run it again."""
        self.decoder.unload()
        if self.head:
            self.head.unload()
        self.vision_encoder = self.head = None
