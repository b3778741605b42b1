"""As compiling.py, for `--gpu-numerics cpu`: python -m tests.gpu.compiling_exact ARCH MODEL"""

import json
import re
import sys

import triton

from common.engine.core.chunk import ScheduledChunk
from common.engine.ops.cuda.exact.ops import ExactOps
from common.engine.runner.decoder import Capacity, Decoder
from tests.engine.decoders import native_ops
from tests.gpu.compiling import MODELS, Compiler, Zeros, spills_in_innermost_loops

# Floats on tensor cores, and arithmetic that is approximate or that flushes subnormals.
INEXACT = re.compile(r"mma\S*\.f32\S*|\S+\.(?:approx|full|ftz)\.\S*f32")


def main(arch, name):
    triton.runtime.driver.set_active(device := Compiler(int(arch)))
    spec, sizes, int8, *_ = MODELS[name]
    ops = ExactOps(device, 1, native_ops(int8=int8))
    decoder = Decoder(spec, Zeros(), ops, Capacity(2048, 2048, 2048, 128))
    for rows in {4, *sizes}:
        decoder.queue([ScheduledChunk([0] * rows, 0, list(range(128)), rows)])
    for kernel, constants in device.kernels.values():
        _, in_loops = spills_in_innermost_loops(kernel.asm["cubin"])
        usage = {"shared": kernel.metadata.shared, "in_loops": in_loops}
        inexact = sorted(set(INEXACT.findall(kernel.asm["ptx"])))
        print(json.dumps({"name": kernel.name, **usage, "inexact": inexact, **constants}))


if __name__ == "__main__":
    main(*sys.argv[1:])
