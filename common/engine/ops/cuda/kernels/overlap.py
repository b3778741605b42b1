"""Lets a kernel start while the one before it ends, on compute capability 9.0 and later.

A kernel that takes `EARLY` is launched with `Device.early`. Until it has called `await_inputs`, it
may read only what no kernel writes, such as weights, and may write nothing.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Waits until all earlier kernels have ended."""
    if EARLY:
        gdc_wait()


@triton.jit
def admit_next(EARLY: tl.constexpr) -> None:
    """The next kernel may start once every program of this one has come here."""
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def begin_short_kernel(EARLY: tl.constexpr) -> None:
    """A short kernel leaves memory idle, so it lets the next product fetch weights meanwhile."""
    admit_next(EARLY)
    await_inputs(EARLY)


@triton.jit
def prefetch(starts: tl.tensor, size: tl.tensor) -> None:
    """Asks for `size` bytes from each of `starts` to be brought into the L2 cache.

    All of them must be multiples of 16.
    """
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2;",
        "=r,l,r",
        [starts.to(tl.int64), size],
        tl.int32,
        is_pure=False,
        pack=1,
    )
