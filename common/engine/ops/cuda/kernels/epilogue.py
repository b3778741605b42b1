"""What happens to a tile of a product before it is stored."""

import triton
import triton.language as tl

from common.engine.ops.cuda.kernels.arithmetic import store


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def _gated(
    gate: tl.tensor,
    up: tl.tensor,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    if ACTIVATION == "swiglu":
        return gate * tl.sigmoid(gate) * up
    elif ACTIVATION == "geglu":
        return _gelu(gate) * up
    else:
        # `where` lets a NaN through, so that it reaches the logits and is reported.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        return gate * tl.sigmoid(gate * SLOPE) * (up + 1)


@triton.jit
def finish(
    total: tl.tensor,
    out_rows: tl.tensor,
    is_row: tl.tensor,
    tile: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    SLOPE: tl.constexpr = 1.0,
    LIMIT: tl.constexpr = 0.0,
) -> None:
    """Applies the activation to a tile, and stores it or, with `ADD`, adds it to the output.

    For a gated activation, the tile's columns alternate between a gate and its up projection.
    `SLOPE` and `LIMIT` are those of clamped_swiglu.
    """
    if (ACTIVATION == "swiglu" or ACTIVATION == "geglu") or ACTIVATION == "clamped_swiglu":
        gate, up = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
        total, outputs = _gated(gate, up, ACTIVATION, SLOPE, LIMIT), outputs // 2
    elif ACTIVATION == "gelu":
        total = _gelu(total)
    elif ACTIVATION == "relu2":
        total = tl.where(total < 0, 0.0, total * total)
    elif ACTIVATION == "gelu_erf":
        total *= 0.5 + 0.5 * tl.erf(total * 0.7071067811865476)
    columns = tile * total.shape[1] + tl.arange(0, total.shape[1])
    places = out_rows[:, None] + columns[None, :]
    mask = is_row[:, None] & (columns < outputs)[None, :]
    if ADD:
        total += tl.load(places, mask)
    store(places, total, mask)
