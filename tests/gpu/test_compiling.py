"""The kernels compile for real cards, within their shared memory and their registers."""

import json
import sys
from pathlib import Path

import pytest

from tests.cluster.harness import run
from tests.gpu.compiling import CARDS, MODELS
from tests.gpu.compiling_formats import FORMATS
from tests.gpu.devices import ON_CARD, one_quick, slow

EVERY = [(arch, name) for arch in CARDS for name in MODELS if name != "quick"]

pytestmark = pytest.mark.skipif(
    ON_CARD, reason="the other tests compile for the card that is there"
)


def compiled_within_limits(module, arch, name, cache):
    """The names of the kernels, each of which fits shared memory and spills in no inner loop."""
    done = run(
        *(arch, name),
        command=[sys.executable, "-m", f"tests.gpu.{module}"],
        env={"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)},
        cwd=Path(__file__).parents[2],
        timeout=290,
    )
    assert done.returncode == 0, done.stderr
    kernels = list(map(json.loads, done.stdout.splitlines()))
    assert not [own for own in kernels if own["shared"] > CARDS[arch][1] or own["in_loops"]]
    return {own["name"] for own in kernels}


@pytest.mark.parametrize(("arch", "model"), one_quick((90, "quick"), *EVERY))
def test_kernels_fit_shared_memory_and_spill_in_no_inner_loop(arch, model, kernel_cache):
    names = compiled_within_limits("compiling", arch, model, kernel_cache)
    assert {"linear", "attend", "norm"} < names


@slow
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("arch", CARDS)
def test_quantised_kernels_do_too_in_every_tile(arch, name, kernel_cache):
    names = compiled_within_limits("compiling_formats", arch, name, kernel_cache)
    assert {"quantized_linear", "quantized_experts", "look_up"} < names
