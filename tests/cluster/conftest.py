from functools import cache

import pytest

from tests.cluster.harness import REAL_MODEL, TINY_CONTEXT, Launcher


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A tiny Llama, with a context so long that a prompt or a reply can be made to last."""
    from tests.tiny_models import save_tiny_llama

    return save_tiny_llama(tmp_path_factory.mktemp("tiny"), max_position_embeddings=TINY_CONTEXT)


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    from tests.tiny_families import save_tiny

    return cache(lambda family: save_tiny(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(autouse=True)
def patient_clients(monkeypatch):
    """On a busy machine a router may take longer to restart than a client would wait for it."""
    monkeypatch.setattr("kvrelay.protocol.failover._RESUME_SECONDS", 120.0)


def _launcher(scope):
    @pytest.fixture(scope=scope)
    def launcher(tmp_path_factory, tiny_model):
        packed = tmp_path_factory.getbasetemp() / "packed"
        with Launcher(tmp_path_factory.mktemp("cluster"), packed, tiny_model) as started:
            yield started

    return launcher


launch, module_launch, session_launch = map(_launcher, ("function", "module", "session"))


@pytest.fixture(scope="session")
def shared_cluster(session_launch):
    return session_launch.serve()


@pytest.fixture
def cluster(shared_cluster):
    """One prefill worker, store and decode worker, for tests in which nothing may go wrong."""
    yield shared_cluster
    shared_cluster.assert_untroubled()


@pytest.fixture(scope="session")
def shared_real_cluster(session_launch):
    """The default model. tests/scheduling.py has only one of pytest's workers start it."""
    return session_launch.serve(REAL_MODEL, served_model_name=None)


@pytest.fixture
def real_cluster(shared_real_cluster):
    yield shared_real_cluster
    shared_real_cluster.assert_untroubled()
