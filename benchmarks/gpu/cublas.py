"""The same engine with cuBLAS for its products, whose bits then depend on the batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from torch import Tensor

from common.engine.gpu.graphs import GraphDecoder
from common.engine.ops.cuda.weights import DeviceWeight

_VALUES = 1024


@triton.jit
def _swiglu(both: tl.tensor, out: tl.tensor, count: tl.tensor, VALUES: tl.constexpr) -> None:
    places = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    pairs = tl.load(both + 2 * places[:, None] + tl.arange(0, 2), places[:, None] < count)
    gate, up = tl.split(pairs.to(tl.float32))
    tl.store(out + places, gate * tl.sigmoid(gate) * up, places < count)


def _linear(x: Tensor, weight: DeviceWeight, out: Tensor, rows: int) -> None:
    torch.mm(x[:rows], weight.values.T, torch.float32, out=out[:rows])


def _linear_add(x: Tensor, weight: DeviceWeight, out: Tensor, rows: int) -> None:
    torch.addmm(out[:rows], x[:rows], weight.values.T, torch.float32, out=out[:rows])


def _activate(x: Tensor, weight: DeviceWeight, out: Tensor, rows: int) -> None:
    count = rows * out.shape[1]
    _swiglu[(triton.cdiv(count, _VALUES),)](x[:rows] @ weight.values.T, out, count, _VALUES)


@contextmanager
def on_cublas(decoder: GraphDecoder) -> Iterator[None]:
    """Runs a Llama's products on cuBLAS.

    The comparison is close to even: the activation is the only kernel that this adds.
    """
    products = patch.multiple(
        decoder.ops, linear=_linear, linear_add=_linear_add, activate=_activate
    )
    with products, patch.object(decoder, "graphs", {}):
        decoder.capture_graphs()
        yield
