"""Stands in for a node: runs the pods that the real controllers make in one namespace."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import count

from tests.chart.rendering import port_number, selects
from tests.cluster.harness import wait_for
from tests.deploy.pod import Pod
from tests.deploy.sandbox import Sandbox

_numbers = count(2)


def _uid(manifest):
    return manifest["metadata"]["uid"]


class Node:
    def __init__(self, namespace, folder, network):
        self.namespace, self._folder, self._network = namespace, folder, network
        self.pods, self.ended, self._reported = {}, [], {}
        (folder / "nsswitch.conf").write_text("hosts: files\n")
        (folder / "hosts").touch()
        self._closing = threading.Event()
        # One thread starts every pod, since a sandbox dies with the thread that started it.
        self._thread = ThreadPoolExecutor(1)
        self._running = self._thread.submit(self._run)

    def close(self):
        self._closing.set()
        self._thread.shutdown()
        for pod in self.pods.values():
            pod.close()
        self._running.result()

    def wait_for(self, condition, what, pause=0.1):
        def holds():
            assert not self._running.done(), self._running.result()
            return condition() or time.sleep(pause)

        return wait_for(holds, what, 240)

    def of_role(self, role):
        return [pod for _, pod in sorted(self.pods.items()) if pod.role == role]

    def wait_until_ready(self, pods):
        self.wait_for(lambda: sum(p.is_ready for p in list(self.pods.values())) == pods, "pods")

    def delete(self, pod):
        self.namespace.plane.succeed("DELETE", self.namespace.path(f"pods/{pod.name}"))
        pod.terminate()

    def _run(self):
        while not self._closing.wait(0.5):
            wanted = self.namespace.all("pods")
            for name, pod in list(self.pods.items()):
                # The API server forgets an unscheduled pod at once; its successor waits here.
                if name not in wanted or _uid(wanted[name]) != _uid(pod.manifest):
                    pod.terminate()
                pod.look()
                if pod.deadline is None:
                    self._report(pod)
                elif pod.exit_code is not None:
                    self.ended.append(self.pods.pop(name))
                    pod.close()
            for name in wanted.keys() - self.pods.keys():
                sandbox = Sandbox(self._network, next(_numbers))
                secrets = self.namespace.all("secrets")
                self.pods[name] = Pod(wanted[name], sandbox, self._folder, secrets)
            self._publish_names()

    def _report(self, pod):
        if (status := pod.status()) != self._reported.get(pod):
            self._reported[pod], (phase, is_ready) = status, status
            now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": now}
            # With its uid, so that it cannot reach a successor of the same name.
            change = {"metadata": {"uid": _uid(pod.manifest)}}
            change["status"] = {"phase": phase, "conditions": [ready]}
            path = self.namespace.path(f"pods/{pod.name}/status")
            response = self.namespace.plane.call("PATCH", path, change)
            assert response.status in (200, 404, 409, 422), response.text

    def endpoints(self, service):
        spec = service["spec"]
        pods = [pod for pod in list(self.pods.values()) if selects(spec["selector"], pod.manifest)]
        return [pod for pod in pods if pod.is_ready or spec.get("publishNotReadyAddresses")]

    def _publish_names(self):
        """As cluster DNS would, except that a Service's name leads straight to its pods."""
        lines = ["127.0.0.1 localhost", *(f"{p.address} {p.name}" for p in self.pods.values())]
        for name, service in self.namespace.all("services").items():
            for pod in self.endpoints(service):
                for port in service["spec"]["ports"]:
                    assert port["port"] == port_number(pod.manifest, port["targetPort"])
                lines.append(f"{pod.address} {name}")
                if pod.manifest["spec"].get("subdomain") == name:
                    lines.append(f"{pod.address} {pod.manifest['spec']['hostname']}.{name}")
        # Pods have this very file mounted, so it is overwritten in place and never empty.
        with (self._folder / "hosts").open("r+") as hosts:
            hosts.write("\n".join([*lines, ""]).ljust(16_384))
