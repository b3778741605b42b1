"""As compiling.py, for `--gpu-numerics cpu`: python -m tests.gpu.compiling_exact ARCH MODEL"""

import json
import re
import sys
from unittest.mock import patch

import triton

from common.engine.core.chunk import ScheduledChunk
from common.engine.ops.cuda.exact import weights as exact_weights
from common.engine.ops.cuda.exact.ops import ExactOps
from common.engine.runner.decoder import Capacity, Decoder
from common.engine.selftest.formats import GivenWeights, noise_matrix
from common.model.quantization.formats import Format, plain_format
from common.model.tensors import Matrix, Part
from tests.engine.decoders import native_ops
from tests.gpu.compiling import MODELS, Compiler, Zeros, add_terms, spills_in_innermost_loops

# Floats on tensor cores, and arithmetic that is approximate or that flushes subnormals.
INEXACT = re.compile(r"mma\S*\.f32\S*|\S+\.(?:approx|full|ftz)\.\S*f32")


def run_float_formats(device):
    ops = ExactOps(device, 1, native_ops(), float32_inputs=True)
    for format in (None, plain_format("float32"), Format("FP8", 8, "float8_e4m3fn", block=128)):
        weights = GivenWeights({"w": noise_matrix("w", format, 64, 256)}) if format else Zeros()
        (weight,) = ops.matrices(weights, [Matrix((Part("w", (64, 256)),))])
        for tile in exact_weights.CHAIN_TILES:
            with patch.object(exact_weights, "CHAIN_TILES", (tile,)):
                ops.linear(ops.operand(64, 256), weight, ops.rows(64, 64), 64)


def run_model(device, spec, sizes, int8):
    ops = ExactOps(device, 1, native_ops(int8=int8))
    decoder = Decoder(spec, Zeros(), ops, Capacity(2048, 2048, 2048, 128))
    for rows in {4, *sizes}:
        decoder.queue([ScheduledChunk([0] * rows, 0, list(range(128)), rows)])
    add_terms(ops, spec.hidden_size)


def main(arch, name):
    triton.runtime.driver.set_active(device := Compiler(int(arch)))
    if name == "float formats":
        run_float_formats(device)
    else:
        run_model(device, *MODELS[name])
    for kernel, constants in device.kernels.values():
        _, in_loops = spills_in_innermost_loops(kernel.asm["cubin"])
        usage = {"shared": kernel.metadata.shared, "in_loops": in_loops}
        inexact = sorted(set(INEXACT.findall(kernel.asm["ptx"])))
        print(
            json.dumps({"name": kernel.name, **usage, "inexact": inexact, **constants}, default=str)
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
