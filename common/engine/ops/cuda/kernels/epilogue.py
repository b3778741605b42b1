"""What happens to a tile of a product before it is stored."""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.arithmetic import store


@triton.jit
def finish(
    total: tl.tensor,
    out_rows: tl.tensor,
    is_row: tl.tensor,
    tile: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Applies the activation to a tile, and stores it or, with `ADD`, adds it to the output.

    For swiglu, the tile's columns alternate between a gate and its up projection.
    """
    if ACTIVATION == "swiglu":
        gate, up = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
        total, outputs = gate * tl.sigmoid(gate) * up, outputs // 2
    elif ACTIVATION == "gelu":
        total *= tl.sigmoid(1.5957691216057308 * (total + 0.044715 * total * total * total))
    elif ACTIVATION == "gelu_erf":
        total *= 0.5 + 0.5 * tl.erf(total * 0.7071067811865476)
    columns = tile * total.shape[1] + tl.arange(0, total.shape[1])
    places = out_rows[:, None] + columns[None, :]
    mask = is_row[:, None] & (columns < outputs)[None, :]
    if ADD:
        total += tl.load(places, mask)
    store(places, total, mask)
