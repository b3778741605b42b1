"""Chooses the ops that a worker runs on."""

import logging

import numpy as np

from common.engine.ops import has_native_ops
from common.engine.ops.interface import Ops
from common.engine.selftest.numerics import numerics_digest
from common.machine.errors import StartupError

log = logging.getLogger(__name__)

_NO_NATIVE = (
    "this install has no native ops, since it found no C++ compiler or no Python headers; "
    "install those and reinstall kvrelay"
)


def choose_ops(
    backend: str,
    isa: str,
    weights_dtype: str,
    threads: int,
    core_share: str | None = None,
    *,
    compress: bool = False,
    int8: bool = False,
    float32_inputs: bool = False,
) -> Ops:
    """Chooses between the CPU back ends, native and torch.

    `core_share` is SLOT:FILE. FILE is the shared table through which one machine's workers split
    its cores, and SLOT is this worker's entry in it.
    """
    has_native = has_native_ops()
    if backend == "native" and not has_native:
        raise StartupError(f"--backend native: {_NO_NATIVE}")
    if backend != "torch" and has_native:
        return _native_ops(
            isa, threads, core_share, compress=compress, int8=int8, float32_inputs=float32_inputs
        )
    if backend == "auto":
        log.warning("running on torch ops, which are slower and not reproducible: %s", _NO_NATIVE)
    from common.engine.ops.reference import TorchOps

    return TorchOps("float32" if weights_dtype == "float32" else "bfloat16", threads, int8=int8)


def _native_ops(isa: str, threads: int, core_share: str | None, **options: bool) -> Ops:
    from common.engine.ops._native import runnable_kernels
    from common.engine.ops.native import NativeOps

    runnable = runnable_kernels()
    candidates = [name for name in runnable if isa in ("auto", name.partition("_")[0])]
    if not candidates:
        raise StartupError(f"--isa {isa}: this processor runs only {', '.join(runnable)}")
    ops = NativeOps(candidates[0], threads, **options)
    # vdpbf16ps is documented to round as two FMAs do. It is used only where that proves true.
    if candidates[0] == "avx512_bf16":
        plain = NativeOps("avx512", threads, **options)
        if numerics_digest(ops) != numerics_digest(plain):
            log.info("this processor's vdpbf16ps rounds differently; using plain AVX-512")
            ops = plain
    if core_share:
        slot, _, path = core_share.partition(":")
        ops.share_cores(np.memmap(path, np.uint64), int(slot))
    return ops
