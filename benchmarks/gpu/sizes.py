"""How large the model and its loads are: on a card, and in a rehearsal on the CPU."""

import random
from typing import NamedTuple


class Size(NamedTuple):
    device: str
    config: dict[str, int]
    long_prompt: int
    question: int  # the tokens in a short prompt
    reply: int
    users: int
    step_tokens: int
    square: int  # the side of the matrices that find the card's limits

    def prompt(self, tokens: int) -> list[int]:
        """A random prompt, which no cache has seen."""
        return random.choices(range(self.config["vocab_size"]), k=tokens)


_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings"),
)
_LLAMA_8B = dict(zip(_FIELDS, (128_256, 4096, 14_336, 32, 32, 8, 8192), strict=True))
_TINY = dict(zip(_FIELDS, (300, 32, 32, 2, 2, 1, 96), strict=True))

SIZES = {
    "cuda": Size("cuda", _LLAMA_8B, 8000, 128, 256, 64, 2048, 8192),
    "cpu": Size("cpu", _TINY, 70, 20, 6, 2, 24, 256),
}
