"""Text encoders as data: BERT-style models that make embeddings, or score a query and a text."""

from dataclasses import dataclass
from typing import Literal

EncoderTask = Literal["embedding", "rerank"]


@dataclass(frozen=True)
class EncoderChoice:
    """What the flags say of one encoder."""

    task: EncoderTask
    model: str
    revision: str | None = None
    names: tuple[str, ...] = ()
