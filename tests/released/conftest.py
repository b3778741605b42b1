import pytest

from tests.cluster.harness import Launcher
from tests.released import RELEASES


def _launcher(scope):
    @pytest.fixture(scope=scope)
    def launcher(tmp_path_factory):
        folder = tmp_path_factory.mktemp("cluster")
        with Launcher(folder, folder / "cache", model=None) as started:
            yield started

    return launcher


launch, module_launch = map(_launcher, ("function", "module"))


_OLDER = [pytest.param(path, marks=pytest.mark.slow) for path in RELEASES[:-1]]


@pytest.fixture(scope="module", params=[*_OLDER, RELEASES[-1]], ids=lambda path: path.name)
def release(request):
    return request.param
