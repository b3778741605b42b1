import os

import pytest

from common.machine.errors import StartupError
from common.machine.gpus import gpus_for
from tests.tiny_models import save_tiny_llama

pytest.importorskip("triton", reason="Triton is made only for Linux")


@pytest.fixture(scope="package", autouse=True)
def _card_if_asked_for():
    from tests.gpu.devices import ON_CARD

    try:
        gpus_for("cuda" if ON_CARD else "native")
    except StartupError as error:
        pytest.exit(f"{error}; `make check-gpu-kernels` needs no GPU", 1)


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="package")
def kernel_cache(tmp_path_factory):
    """Models have many kernels in common, so all of a run's workers share what they compile."""
    own = tmp_path_factory.getbasetemp()
    return (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "triton"
