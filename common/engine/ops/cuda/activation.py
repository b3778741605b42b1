"""An activation apart from its product. It has the same bits as in the product's own kernel."""

from torch import Tensor
from triton import cdiv

from common.engine.ops.cuda.device import PROGRAM_VALUES, Device
from common.engine.ops.cuda.kernels.epilogue import activate_rows
from common.model.tensors import Matrix


def apply_activation(device: Device, x: Tensor, matrix: Matrix, out: Tensor, rows: int) -> None:
    """`x` is the matrix's product. If it is gated, gate and up outputs alternate."""
    device.launch(
        activate_rows,
        (rows, cdiv(matrix.outputs, PROGRAM_VALUES)),
        *(x, out, matrix.outputs, x.stride(0), out.stride(0)),
        ACTIVATION=matrix.activation,
        SLOPE=float(matrix.clamp[0]),
        LIMIT=float(matrix.clamp[1]),
        VALUES=PROGRAM_VALUES,
        **device.early,
    )
