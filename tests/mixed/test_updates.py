"""A worker of the last release cannot take new weights, and must not serve the old ones on."""

import os
import signal

import pytest

import kvrelay
from tests.cluster.harness import HOST, SAMPLED, bits, free_port, wait_for
from tests.tiny_checkpoints import save_trained


def test_an_old_worker_stops_an_update_and_an_old_router_follows_one(launch, commands, tmp_path):
    trained, port = save_trained(launch.model, tmp_path / "trained", 1), free_port()
    old = launch.service("decode", command=commands["old"], grpc_port=port)
    new = launch.service("decode")
    old_router = launch.router(command=commands["old"], peers=new)
    router = launch.router(peers=f"{new},{HOST}:{port}", routing="round-robin").wait_until_ready(3)

    def worker(address):
        return next(own for own in router.workers("decode") if own["address"] == address)

    before = old_router.wait_until_ready().client.generate("Hi", **SAMPLED)
    with pytest.raises(kvrelay.InvalidRequestError, match="too old for updates"):
        router.client.update_weights(trained)
    os.kill(worker(old)["pid"], signal.SIGKILL)
    wait_for(lambda: worker(old)["state"] == "lost", "its loss")
    (fingerprint,) = router.client.update_weights(trained).system_fingerprints

    launch.service("decode", command=commands["old"], grpc_port=port)
    wait_for(lambda: worker(old)["state"] == "ready", "its return")
    assert "unused: it does not have the current weights" in worker(old)["problem"]
    replies = [own.client.generate("Hi", **SAMPLED) for own in (router, router, old_router)]
    assert {reply.system_fingerprint for reply in replies} == {fingerprint}
    assert bits(replies[0]) == bits(replies[2]) != bits(before)
