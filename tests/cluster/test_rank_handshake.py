"""While a group forms, its ranks let in each other and nobody else."""

import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from common.cluster.credentials import ClusterCredentials
from common.cluster.settings import ServiceSettings
from common.engine.core.events import EngineError
from common.engine.sharding.sockets import SocketTransport
from common.worker.group.handshake import Handshake, Route
from kvrelay.v1.group_pb2 import Meeting
from tests.cluster.certificates import make_certificates
from tests.cluster.harness import HOST, at_once

ROUTES = UP, DOWN = Route(0, 0, 1), Route(0, 1, 0)


class Group(ExitStack):
    """Rank 0, waiting for rank 1."""

    def __init__(self, **settings):
        super().__init__()
        self.settings, self.secret = settings, secrets.token_bytes(32)
        listener = socket.create_server((HOST, 0))
        self.address = listener.getsockname()
        self.rank_0 = self.enter_context(ThreadPoolExecutor(1)).submit(self.open, 0, listener)

    def open(self, rank, listener=None, secret=None, settings=None):
        meeting = Meeting(secret=secret or self.secret, addresses=[f"{HOST}:{self.address[1]}"])
        own = ClusterCredentials(ServiceSettings(**self.settings if settings is None else settings))
        listener = listener or socket.create_server((HOST, 0))
        opened = Handshake(meeting, own, 60).open(rank, ROUTES, listener)
        return {route: self.enter_context(each) for route, each in opened.items()}

    def assert_forms_and_gathers(self):
        second, first = self.open(1), self.rank_0.result()
        transports = (
            SocketTransport({1: first[UP]}, {1: first[DOWN]}),
            SocketTransport({0: second[DOWN]}, {0: second[UP]}),
        )
        # More than the sockets' buffers hold, so both must read while they write.
        values = torch.rand(2, 4 << 20)

        def gather(rank):
            parts = [torch.empty_like(each) for each in values]
            transports[rank].all_gather(parts, values[rank], range(2))
            return torch.stack(parts)

        assert all(gathered.equal(values) for gathered in at_once(gather, range(2)))


def test_caller_without_the_secret_is_refused_and_holds_up_no_rank(caplog):
    with Group(cluster_token="token") as group, socket.create_connection(group.address):
        with pytest.raises(EngineError, match=r"cannot reach rank 0 at .* refused this rank"):
            group.open(1, secret=secrets.token_bytes(32))
        assert f"refused a connection from {HOST}" in caplog.text
        group.assert_forms_and_gathers()


def test_under_mutual_tls_the_secret_is_not_enough(program, tmp_path):
    def certificates(name):
        (folder := tmp_path / name).mkdir()
        return make_certificates(program("openssl"), folder).for_cluster()

    ours, theirs = certificates("ours"), certificates("theirs")
    with Group(**ours) as group:
        for settings in ({}, theirs | {"cluster_ca_certs": ours["cluster_ca_certs"]}):
            with pytest.raises(EngineError, match="cannot reach rank 0"):
                group.open(1, settings=settings)
        group.assert_forms_and_gathers()
