"""Compiles, with no card, each kernel that some real shapes use: python -m tests.gpu.compiling ARCH

It needs a process of its own, since Triton either interprets or compiles. It prints a line of JSON
for each kernel.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import ml_dtypes
import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from common.engine.core.chunk import ScheduledChunk
from common.engine.core.sampling import SamplingParams
from common.engine.ops.cuda.attention import PagedAttention
from common.engine.ops.cuda.device import Card, Device
from common.engine.ops.cuda.ops import CudaOps
from common.engine.ops.cuda.sampling import Sampler
from common.engine.runner.decoder import Capacity, Decoder
from common.model.spec import (
    ExpertsSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    Rope,
    Routing,
)
from tests.specs import changed, llama_spec

# Multiprocessors, and the shared memory that a program may use: an A100, an L40S and an H100.
CARDS = {80: (108, 166_912), 89: (142, 101_376), 90: (132, 232_448)}

_LLAMA = llama_spec(1024, 4096, 14_336, 32, 8, 128, 5e5)
_SMALL = changed(_LLAMA, hidden_size=768, size=3072, heads=12, kv_heads=12, head_dim=64)
_GROUPED = Routing(8, sigmoid=True, groups=8, groups_per_token=4)
_CLAMPED = ExpertsSpec(16, 768, Routing(4), 0, "clamped_swiglu", (1.702, 7), bias=True)
_EVERY_SIZE = (1, 24, 64, 128, 256, 512, 2048)


def _beside(spec, **changes):
    """Its layers, and as many again with these changes."""
    other = changed(spec, **changes)
    return replace(other, layers=(*spec.layers, *other.layers))


_WIDE_HEADS, _SINKS = (
    changed(_SMALL, head_dim=256),
    changed(_SMALL, sinks=True, heads=24, kv_heads=3),
)
# Each with the sizes of its steps, and whether its KV is int8.
MODELS = {
    "llama": (_LLAMA, _EVERY_SIZE, False),
    "quick": (_LLAMA, (1,), False),
    "int8": (changed(_LLAMA, qk_norm=True, qkv_bias=True, heads=28, kv_heads=4), (1, 64), True),
    "gelu": (
        changed(_SMALL, activation="gelu", centred=True, rope=None, learned_positions=True),
        (1, 2048),
        False,
    ),
    "neox": (changed(_SMALL, activation="gelu_erf", partial_rope=16), (1, 2048), False),
    "odd": (changed(_SMALL, hidden_size=576, size=1000, head_dim=80), (1, 2048), False),
    "wide heads": (changed(_SMALL, kv_heads=2, head_dim=256), (1, 64), False),
    "experts": (changed(_SMALL, feed_forward=ExpertsSpec(16, 768, Routing(8))), _EVERY_SIZE, False),
    "windows": (_beside(_WIDE_HEADS, window=1024, keeps_only_windows=True), (1, 64), False),
    "sinks": (_beside(_SINKS, window=128, keeps_only_windows=True), (1, 64), False),
    "heads of 512": (changed(_SMALL, kv_heads=2, head_dim=512), (1, 64), False),
    "delta rule": (
        _beside(changed(_SMALL, gated=True), mixer=GatedDeltaSpec(32, 16, 128, 128, 4)),
        (1, 64),
        False,
    ),
    "mamba": (_beside(_SMALL, mixer=Mamba2Spec(48, 1, 128, 64, 4)), (1, 64), False),
    "clamped experts": (changed(_SMALL, feed_forward=_CLAMPED), (1, 2048), False),
    "latent": (
        changed(
            _SMALL,
            mixer=LatentAttentionSpec(16, 512, 64, 128, 128, 1536, True, Rope(5e5)),
            feed_forward=ExpertsSpec(256, 64, _GROUPED),
        ),
        (1, 64),
        False,
    ),
}


class Zeros:
    def tensor(self, name, *shape, index=None):
        return np.zeros(shape if index is None else shape[1:], ml_dtypes.bfloat16)

    def format(self, name):
        return None


class Compiler(Device):
    """It is also Triton's driver. Its tensors have only shapes."""

    def __init__(self, arch):
        super().__init__("meta")
        self.processors, self.shared_bytes = CARDS[arch]
        self.adapt_to(arch // 10)
        self.kernels, self._target = {}, GPUTarget("cuda", arch, 32)

    def launch(self, kernel, grid, *arguments, **constants):
        def compile_only(*arguments, **constants):
            compiled = kernel.warmup(*arguments, grid=grid, **constants)
            self.kernels[compiled.hash] = compiled, constants

        Card.launch(self, {grid: compile_only}, grid, *arguments, **constants)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self._target


def spills_in_innermost_loops(cubin):
    """Loads and stores of local memory. A few outside those loops cost nothing that shows."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, file.name]
        # Spills go to the stack, and to disassemble a kernel takes about as long as to compile it.
        if " STACK:0 " in subprocess.check_output([*command, "-res-usage"], text=True):
            return 0, 0
        listing = subprocess.check_output([*command, "-sass"], text=True)
    code = {int(at, 16): text for at, text in re.findall(r"/\*(\w{4,})\*/ +(.*);", listing)}
    jumps = ((at, re.search(r"BRA.* 0x(\w+)", text)) for at, text in code.items())
    loops = [range(int(jump[1], 16), at) for at, jump in jumps if jump and int(jump[1], 16) < at]
    innermost = [
        loop for loop in loops if not any(own.stop in loop for own in loops if own is not loop)
    ]
    spills = [at for at, text in code.items() if re.search(r"\b(LDL|STL)\b", text)]
    return len(spills), sum(any(at in loop for loop in innermost) for at in spills)


def add_terms(ops, width):
    tiles = ops.rows(1, 17).long()
    ops.add_terms(ops.operand(16, width), tiles, 0, ops.rows(16, width))


def main(arch, *names):
    triton.runtime.driver.set_active(device := Compiler(int(arch)))
    for spec, sizes, int8 in map(MODELS.get, names):
        ops = CudaOps(device, 1, int8=int8)
        decoder = Decoder(spec, Zeros(), ops, Capacity(2048, 2048, 2048, 128))
        for rows in sizes:
            decoder.queue([ScheduledChunk([0] * rows, 0, list(range(128)), rows)])
        Sampler(device).queue(decoder.logits, [SamplingParams(1.0, top_logprobs=0)])
        add_terms(ops, spec.hidden_size)
        if spec is _LLAMA and len(sizes) > 1:
            ops.attention = PagedAttention(device, one_shape=True)
            decoder.queue([ScheduledChunk([0], 0, [0], 1)])
    report(device)


def report(device):
    for kernel, constants in device.kernels.values():
        spills, in_loops = spills_in_innermost_loops(kernel.asm["cubin"])
        usage = {"shared": kernel.metadata.shared, "spills": spills, "in_loops": in_loops}
        print(json.dumps({"name": kernel.name, **usage, **constants}, default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
