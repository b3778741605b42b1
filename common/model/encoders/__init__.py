"""Text encoders as data: BERT-style models that make embeddings, or score a query and a text."""

from typing import Literal

EncoderTask = Literal["embedding", "rerank"]
