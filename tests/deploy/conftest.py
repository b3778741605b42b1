import socket

import psutil
import pytest

from tests.cluster.conftest import family_model, launch, module_launch, session_launch, tiny_model
from tests.deploy.control_plane import ControlPlane
from tests.deploy.sandbox import add_bridge

__all__ = ["family_model", "launch", "module_launch", "session_launch", "tiny_model"]


@pytest.fixture(scope="session")
def control_plane(session_launch, program):
    return ControlPlane(session_launch, program)


@pytest.fixture(scope="session")
def pod_network(program):
    """These tests add links and addresses, so they never run on a machine's real network."""
    links = {name for name, own in psutil.net_if_stats().items() if own.isup}
    if links != {"lo"} or not hasattr(socket, "AF_NETLINK"):
        pytest.fail("this needs a network namespace of its own, as `make test-deploy` gives it")
    for name in ("bwrap", "ip", "ss", "nsenter", "unshare"):
        program(name)
    add_bridge()
