import os

import pytest

from tests.cluster.conftest import family_model, launch, module_launch, tiny_model  # noqa: F401
from tests.cluster.harness import KVRELAY


@pytest.fixture(scope="session")
def commands():
    """The `kvrelay` command of each version."""
    if not (released := os.environ.get("RELEASED_KVRELAY")):
        pytest.fail("RELEASED_KVRELAY must name the last release's command; run `make test-mixed`")
    return {"old": (released,), "new": KVRELAY}
