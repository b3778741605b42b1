"""The chart, installed and running a tiny model from a hub of its own."""

import base64
from collections import Counter
from contextlib import ExitStack, closing

import kvrelay
from tests.chart.policies import allows
from tests.chart.rendering import NAME, RELEASE, merged
from tests.cluster.harness import run
from tests.cluster.mock_hub import COMMIT, mock_hub
from tests.deploy.node import Node
from tests.deploy.sandbox import IPV4


class Release(ExitStack):
    def __init__(self, namespace, folder, model, network=IPV4):
        super().__init__()
        self.namespace, self.model = namespace, model
        self.sent = Counter()  # the bytes of each file from the hub
        hub = self.enter_context(mock_hub(model, str(network[1]), sent=self.sent))
        self._values = {
            "model": {"name": "test/open", "revision": COMMIT},
            "env": {"HF_ENDPOINT": hub},
            "store": {"memory": "128Mi"},
        }
        self.node = self.enter_context(closing(Node(namespace, folder, network)))

    def apply(self, values):
        self._values = merged(self._values, values)
        assert self.namespace.install(self._values) == ""

    def client(self, key=None):
        """Of the first router."""
        if key is None:
            key = base64.b64decode(self.namespace.all("secrets")[NAME]["data"]["api-key"]).decode()
        target = self.node.of_role("router")[0].target
        return self.enter_context(kvrelay.Client(target, api_key=key, timeout=120))

    def wait_until_routed(self, workers):
        """Until every router knows of just so many workers and stores that are ready."""
        for router in self.node.of_role("router"):
            key = router.env["KVRELAY_API_KEY"]
            with kvrelay.Client(router.target, api_key=key, timeout=30) as client:

                def ready(client=client):
                    everyone = client.status()["workers"]
                    return sum(w["role"] != "router" and w["state"] == "ready" for w in everyone)

                self.node.wait_for(lambda: ready() == workers, f"{workers} workers and stores")

    def helm_test(self):
        """Whether it passed, and its pod's log."""
        arguments = ("test", RELEASE, "--namespace", self.namespace.name)
        done = run(*arguments, command=["helm"], env=self.namespace.env)
        return done.returncode == 0, self.node.pods[f"{NAME}-test"].log

    def assert_policies_allow_every_connection(self):
        """Returns them, as pairs of roles."""
        policies = self.namespace.all("networkpolicies", "networking.k8s.io").values()
        by_address, seen = {pod.address: pod for pod in list(self.node.pods.values())}, set()
        for target in by_address.values():
            listening = target.sandbox.listening_ports()
            for (_, port), (address, peer_port) in target.sandbox.connections():
                source = by_address.get(address)
                # Ranks stop listening once they have met, so their connections count both ways.
                if source and (
                    port in listening or peer_port not in source.sandbox.listening_ports()
                ):
                    assert allows(policies, source.manifest, target.manifest, port), port
                    seen.add((source.role, target.role))
        return seen
