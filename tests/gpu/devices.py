"""These tests run in Triton's interpreter, or under TEST_DEVICE=cuda on a GPU.

The interpreter is slow, so most are marked `slow`. `make check-gpu-kernels` runs them all.
"""

import os

import pytest

from common.engine.core.wide_pool import WIDE_PAGES
from common.engine.gpu.graphs import GraphDecoder
from common.engine.ops.cuda.device import Card, Device
from common.engine.ops.cuda.ops import CudaOps
from tests.engine.decoders import load_decoder
from tests.specs import llama_spec

ON_CARD = os.environ.get("TEST_DEVICE") == "cuda"
ChosenDevice = Card if ON_CARD else Device
SMALL_SPEC = llama_spec(99, 48, 80, 2, 1, 16, 1e4)

slow = pytest.mark.slow


def one_quick(first, *others):
    """Parameters of which only the first is in `make test`."""
    as_tuples = (own if isinstance(own, tuple) else (own,) for own in others)
    return [first, *(pytest.param(*own, marks=slow) for own in as_tuples)]


def by_name(kernel, arguments, constants):
    """A launch's arguments."""
    return dict(zip(kernel.arg_names, arguments, strict=False)) | constants


def cuda_ops(device=None, **options):
    return CudaOps(device or ChosenDevice(), 1, **options)


def graph_decoder(folder, ops=None, **options):
    decoder = load_decoder(folder, ops or cuda_ops(), kind=GraphDecoder, **options)
    decoder.capture_graphs()
    return decoder


def pages_of(*wide_pages):
    return [wide * WIDE_PAGES + at for wide in wide_pages for at in range(WIDE_PAGES)]
