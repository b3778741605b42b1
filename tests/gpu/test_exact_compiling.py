"""The kernels of `--gpu-numerics cpu` compile for real cards, to exact arithmetic only."""

import json
import sys
from pathlib import Path

import pytest

from tests.cluster.harness import run
from tests.gpu.compiling import CARDS
from tests.gpu.compiling_exact import INEXACT
from tests.gpu.devices import ON_CARD, slow

CASES = [(arch, name) for arch in CARDS for name in ("llama", "int8", "experts", "float formats")]
# The rarer shapes are compiled only for the card with the least shared memory.
CASES += [(89, name) for name in ("odd", "windows", "sinks", "latent", "delta rule", "mamba")]


@slow
@pytest.mark.skipif(ON_CARD, reason="the other tests compile for the card that is there")
@pytest.mark.parametrize(("arch", "model"), CASES)
def test_kernels_are_exact_fit_shared_memory_and_spill_in_no_inner_loop(arch, model, kernel_cache):
    done = run(
        *(arch, model),
        command=[sys.executable, "-m", "tests.gpu.compiling_exact"],
        env={"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(kernel_cache)},
        cwd=Path(__file__).parents[2],
        timeout=290,
    )
    assert done.returncode == 0, done.stderr
    kernels = list(map(json.loads, done.stdout.splitlines()))
    assert "chained_linear" in {own["name"] for own in kernels}
    assert not [own for own in kernels if own["shared"] > CARDS[arch][1] or own["in_loops"]]
    assert not [own for own in kernels if own["inexact"]]


@slow
def test_inexact_instructions_are_told_from_exact_ones():
    inexact = "ex2.approx.ftz.f32 div.full.f32 sqrt.rn.ftz.f32 mma.sync.m16n8k16.f32.bf16.bf16.f32"
    exact = "fma.rn.f32 div.rn.f32 sqrt.rn.f32 mma.sync.m16n8k32.s32.s8.s8.s32"
    assert INEXACT.findall(f"{exact} {inexact}") == inexact.split()
