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
