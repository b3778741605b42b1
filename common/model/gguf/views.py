"""How a tensor that a layer reads is made from one that a GGUF file stores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from common.model.gguf.header import StoredTensor

Runs = tuple[range, ...]


class View(NamedTuple):
    """A stored tensor, or one of the matrices that it holds."""

    tensor: StoredTensor
    rows: Runs = ()  # the stored rows that it has, in its own order; all of them if empty
    columns: Runs = ()  # likewise, but they are all there, in runs of one length
    is_rate: bool = False  # the file has -exp of each value

    @property
    def shape(self) -> tuple[int, ...]:
        first, *rest = self.tensor.shape
        return (sum(map(len, self.rows)) or first, *rest)


def unpaired(width: int, head_dim: int) -> Runs:
    """Each head's even rows, and then its odd ones."""
    heads = range(0, width, head_dim)
    return tuple(range(at + odd, at + head_dim, 2) for at in heads for odd in (0, 1))


def undealt(heads: int, key_heads: int, each: int, first: int = 0) -> Runs:
    """Brings together the heads of each key head. They have `each` rows, from row `first` on."""
    order = (head for key in range(key_heads) for head in range(key, heads, key_heads))
    return tuple(range(first + head * each, first + (head + 1) * each) for head in order)


def flat(stack: StoredTensor) -> StoredTensor:
    return stack._replace(shape=(math.prod(stack.shape[:-1]), stack.shape[-1]))


def cut(tensor: StoredTensor, counts: Sequence[int]) -> list[StoredTensor]:
    """Divides the first axis into parts of these lengths."""
    parts, offset = [], tensor.offset
    for count in counts:
        parts.append(tensor._replace(shape=(count, *tensor.shape[1:]), offset=offset))
        offset += tensor.bytes_of(math.prod(parts[-1].shape))
    return parts
