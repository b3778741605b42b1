"""The kernels compile for real cards, within their shared memory and their registers."""

import json
import sys
from pathlib import Path

import pytest

from tests.cluster.harness import run
from tests.gpu.compiling import CARDS, MODELS
from tests.gpu.devices import ON_CARD, one_quick

EVERY = [(arch, name) for arch in CARDS for name in MODELS if name != "quick"]


@pytest.mark.skipif(ON_CARD, reason="the other tests compile for the card that is there")
@pytest.mark.parametrize(("arch", "model"), one_quick((90, "quick"), *EVERY))
def test_kernels_fit_shared_memory_and_spill_in_no_inner_loop(arch, model, tmp_path):
    done = run(
        *(arch, model),
        command=[sys.executable, "-m", "tests.gpu.compiling"],
        env={"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        cwd=Path(__file__).parents[2],
        timeout=290,
    )
    assert done.returncode == 0, done.stderr
    kernels = list(map(json.loads, done.stdout.splitlines()))
    assert {"linear", "attend", "norm"} < {own["name"] for own in kernels}
    assert not [own for own in kernels if own["shared"] > CARDS[arch][1] or own["in_loops"]]
