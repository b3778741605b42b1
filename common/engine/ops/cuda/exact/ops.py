"""The cuda ops, with a kernel in the native ops' order wherever theirs has another."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from common.engine.ops.cuda.adapters import TermOrder
from common.engine.ops.cuda.device import PROGRAM_VALUES, Device
from common.engine.ops.cuda.exact.attention import ChainedAttention
from common.engine.ops.cuda.exact.kernels import rowwise as kernels
from common.engine.ops.cuda.exact.kernels.matmul import add_in_a_chain
from common.engine.ops.cuda.exact.sampling import HostSampler
from common.engine.ops.cuda.exact.weights import ChainedWeight
from common.engine.ops.cuda.ops import CudaOps
from common.engine.ops.interface import Ops
from common.model.quantization.formats import Format
from common.model.tensors import Matrix
from common.model.weights import Weights


class ExactOps(CudaOps):
    bits_of = "native"
    _term_order = TermOrder(add_in_a_chain, splits=1, depth=32)

    def __init__(
        self, device: Device, threads: int, native: Ops, *, float32_inputs: bool = False
    ) -> None:
        """`native` are the host's ops, of the same options. They sample, and they test the card."""
        super().__init__(device, threads, int8=native.kv_dtype == "int8")
        self.native = native
        self.attention = self.own_attention = ChainedAttention(device)
        self._sampler = HostSampler(device, native)
        self._operand_type = torch.float32 if float32_inputs else torch.bfloat16

    def operand(self, capacity: int, width: int) -> Tensor:
        return torch.empty(capacity, width, dtype=self._operand_type, device=self.device.where)

    def _packs(self, format: Format | None) -> bool:
        return format is not None and not format.float_codes

    def _float_weight(self, matrix: Matrix, weights: Weights) -> ChainedWeight:
        return ChainedWeight(matrix, weights, self.device)

    def _norm(
        self, x: Tensor, gain: Tensor, eps: float, out: Tensor | None, rows: int, heads: int
    ) -> None:
        padded = next_power_of_2(gain.shape[1])
        vectors = max(1, PROGRAM_VALUES // padded)
        self.device.launch(
            kernels.lane_norm,
            (cdiv(rows * heads, vectors),),
            *(x, gain, out, float(eps), rows * heads, x.stride(0)),
            HEADS=heads,
            WIDTH=gain.shape[1],
            CENTRED=len(gain) > 1,
            VECTORS=vectors,
            PADDED=padded,
            **self.device.early,
        )

    def norm_heads(
        self, x: Tensor, gain: Tensor, eps: float, first_column: int, heads: int, rows: int
    ) -> None:
        self._norm(x[:, first_column:], gain, eps, None, rows, heads)

    def to_operand(self, x: Tensor, out: Tensor, rows: int) -> None:
        count = rows * x.shape[1]
        grid = (cdiv(count, PROGRAM_VALUES),)
        self.device.launch(kernels.round_rows, grid, x, out, count, PROGRAM_VALUES)
