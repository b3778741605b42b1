"""Compares a kernel with the reference ops, and with itself in other steps."""

from common.engine.ops.reference import TorchOps
from common.engine.selftest.tiny_model import NoiseWeights
from tests.engine.decoders import rms, same_bits
from tests.gpu.devices import cuda_ops

NOISE = NoiseWeights()


def reference(**options):
    return TorchOps("bfloat16", 1, **options)


def assert_close(found, expected, tolerance=0.01):
    assert (rms(found - expected) <= tolerance * rms(expected)).all()


def check(trial, **options):
    whole = [range(trial.steps[-1].stop)]
    found = trial.run(ops := cuda_ops(**options), whole)
    assert_close(found, trial.run(reference(**options), whole), trial.tolerance)
    assert same_bits(trial.run(ops, trial.steps), found)
    return found
