"""The ops of `--gpu-numerics cpu`, and their comparison with the native ops."""

from common.engine.gpu.exact_selftest import Unqueued
from common.engine.ops.cuda.exact.ops import ExactOps
from tests.engine.decoders import native_ops, same_bits
from tests.gpu.devices import ChosenDevice


def exact_ops(*, int8=False, float32_inputs=False):
    native = native_ops(int8=int8, float32_inputs=float32_inputs)
    return ExactOps(ChosenDevice(), 1, native, float32_inputs=float32_inputs)


def assert_native_bits(run, **options):
    """`run` takes a back end's ops, and returns an array."""
    ops = exact_ops(**options)
    found, expected = run(ops), run(Unqueued(ops.native))
    assert expected.any()
    assert same_bits(found, expected), (
        f"{(found != expected).sum()} of {found.size} differ, by {abs(found - expected).max()}"
    )
    return found
