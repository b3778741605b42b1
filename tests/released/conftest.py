from functools import cache

import pytest

from tests.cluster.harness import Launcher
from tests.released.models import STORED, build_model


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return cache(lambda name: build_model(name, tmp_path_factory.mktemp(name)))


def _launcher(scope):
    @pytest.fixture(scope=scope)
    def launcher(tmp_path_factory, model):
        packed = tmp_path_factory.getbasetemp() / "packed"
        with Launcher(tmp_path_factory.mktemp("cluster"), packed, model(STORED)) as started:
            yield started

    return launcher


launch, module_launch = map(_launcher, ("function", "module"))
