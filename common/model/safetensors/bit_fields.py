"""Takes codes of a few bits out of int32 words."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_STRIP = 16  # words in a cache line
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # where a word keeps each of its eight codes


def transposed(words: NDArray[Any]) -> NDArray[Any]:
    """A copy made in strips, which is several times faster when rows are a power of two apart."""
    turned = np.empty(words.shape[::-1], words.dtype)
    for first in range(0, len(words), _STRIP):
        turned[:, first : first + _STRIP] = words[first : first + _STRIP].T
    return turned


def unpack_rows(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Each row of words is one run of bits, lowest first, in which a code may span two words."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return packed
    if bits == 4:
        pairs = packed.astype(np.uint16)
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)
    rows, width = packed.shape
    # Eight codes fill `bits` bytes. Three halvings then move each code to a byte of its own.
    eights = np.zeros((rows, -(-width // bits), 8), np.uint8)
    for at in range(bits):
        column = packed[:, at::bits]
        eights[:, : column.shape[1], at] = column
    spread = eights.view(np.uint64)[..., 0]
    for codes in (4, 2, 1):
        spread |= spread << (codes * (8 - bits))
        spread &= sum(((1 << codes * bits) - 1) << lane for lane in range(0, 64, 8 * codes))
    return eights.reshape(rows, -1)[:, : width * 8 // bits]


def unpack_awq(words: NDArray[Any]) -> NDArray[np.uint8]:
    """From [input][word of eight outputs] to [output][input]."""
    by_word = transposed(words)
    codes = np.empty((len(by_word), 8, len(words)), np.uint8)
    for output, nibble in enumerate(_AWQ_NIBBLES):
        np.right_shift(by_word, 4 * nibble, out=codes[:, output], casting="unsafe")
    codes &= 15
    return codes.reshape(-1, len(words))
