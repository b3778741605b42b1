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
    """A short kernel leaves room on the card, so the next can be launched at once."""
    admit_next(EARLY)
    await_inputs(EARLY)


@triton.jit
def prefetch(places: tl.tensor) -> None:
    """Begins to bring the cache line at each place into the L2 cache."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [places], tl.int32, False, pack=1)
