"""Compiles a format's kernels in every tile: python -m tests.gpu.compiling_formats ARCH FORMAT"""

import sys
from unittest import mock

import triton

from common.engine.ops.cuda import quantized, quantized_tiles
from common.engine.ops.cuda.ops import CudaOps
from common.engine.selftest.formats import GivenWeights, noise_matrix
from common.model.quantization.formats import Format
from common.model.quantization.ggml import FORMATS as GGML_FORMATS
from common.model.spec import Routing
from common.model.tensors import Matrix, Part
from tests.gpu.compiling import Compiler, report

# Between them they have every kind of plane, table and factor.
FORMATS = {
    **{name: GGML_FORMATS[name] for name in ("Q4_0", "Q8_0", "Q2_K", "Q5_K", "Q6_K", "MXFP4")},
    "act-order": Format("GPTQ4", 4, block=128, offset="zero point", reordered=True),
    "FP8": Format("FP8", 8, "float8_e4m3fn", block=128, scale_type="float32"),
    "FP8-by-row": Format("FP8", 8, "float8_e4m3fn", block=0, scale_type="bfloat16"),
}
_WIDTH = 1024


def main(arch, name):
    triton.runtime.driver.set_active(device := Compiler(int(arch)))
    ops, own = CudaOps(device, 1), FORMATS[name]
    shapes = {"up": (2 * _WIDTH, _WIDTH), "down": (_WIDTH, _WIDTH)}
    weights = GivenWeights({key: noise_matrix(key, own, *shape) for key, shape in shapes.items()})
    wanted = Matrix((Part("up", shapes["up"]),), "swiglu"), Matrix((Part("down", shapes["down"]),))
    up, down = ops.matrices(weights, wanted)
    experts = ops.experts([up], [down], Routing(1), [0.0], 0)
    x, out = ops.operand(1, _WIDTH), ops.rows(1, _WIDTH)
    ops.embed(down, [0], 1.0, out)
    ops.apply_activation(ops.rows(1, 2 * _WIDTH), up, x, 1)
    for tile in quantized_tiles.tiles_for(up.layout, device):
        with mock.patch.object(quantized, "choose_tile", return_value=tile):
            ops.activate(x, up, x, 1)
            ops.add_experts(x, ops.rows(1, 1), experts, out, 1)
    report(device)


if __name__ == "__main__":
    main(*sys.argv[1:])
