"""What a kubelet does for one pod: variables, volumes, containers, probes and the grace period."""

import base64
import re
import signal
import socket
import time
from contextlib import suppress

import psutil

from common.cluster.addresses import join_address
from tests.chart.rendering import container_of, port_number
from tests.cluster.harness import Process, wait_for
from tests.cluster.scraping import get


def _expand(text, env):
    return re.sub(r"\$\((\w+)\)", lambda found: env.get(found[1], found[0]), text)


class Pod:
    def __init__(self, manifest, sandbox, folder, secrets):
        self.manifest, self.name = manifest, manifest["metadata"]["name"]
        self.sandbox, self.address = sandbox, sandbox.address
        self.target = join_address(self.address, 50051)
        self._container, self._spec = container_of(manifest), manifest["spec"]
        self.role, self._node_folder = self._container["name"], folder
        self._folder = folder / manifest["metadata"]["uid"]
        self._folder.mkdir()
        self._secrets = {
            name: {key: base64.b64decode(data).decode() for key, data in secret["data"].items()}
            for name, secret in secrets.items()
        }
        self.env, self.runs, self.deadline = {}, [], None
        for source in self._container.get("envFrom", ()):
            self.env |= self._secrets[source["secretRef"]["name"]]
        for variable in self._container.get("env", ()):
            self.env[variable["name"]] = self._value_of(variable)
        for container in self._spec.get("initContainers", ()):
            process = self._run(container, {}, container["name"])
            assert process.popen.wait(60) == 0, process.log
        self._start()

    def _value_of(self, variable):
        match variable:
            case {"value": text}:
                return _expand(text, self.env)
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._secrets[name][key]
        field = variable["valueFrom"]["fieldRef"]["fieldPath"]
        labels = self.manifest["metadata"]["labels"].items()
        known = {f"metadata.labels['{name}']": value for name, value in labels}
        return (known | {"status.podIP": self.address})[field]

    def _mounts(self, container):
        volumes = {volume["name"]: volume for volume in self._spec.get("volumes", ())}
        mounts = {f"/etc/{n}": (self._node_folder / n, True) for n in ("hosts", "nsswitch.conf")}
        for mount in container.get("volumeMounts", ()):
            volume, folder = volumes[mount["name"]], self._folder / mount["name"]
            if claim := volume.get("persistentVolumeClaim"):
                folder = self._node_folder / claim["claimName"]
            folder.mkdir(exist_ok=True)
            if secret := volume.get("secret"):
                for key, text in self._secrets[secret["secretName"]].items():
                    (folder / key).write_text(text)
            mounts[mount["mountPath"]] = folder, mount.get("readOnly", False)
        return mounts

    def _run(self, container, env, log_name):
        words = [_expand(word, env) for word in (*container["command"], *container.get("args", ()))]
        command = self.sandbox.command(self._spec, self.name, self._mounts(container), env, words)
        return Process(command, self._folder / f"{log_name}.log")

    def _start(self):
        self.runs.append(self._run(self._container, self.env, len(self.runs)))
        self._has_started = self.is_ready = False

    @property
    def log(self):
        return "".join(run.log for run in self.runs)

    @property
    def exit_code(self):
        return self.runs[-1].popen.poll()

    def passes(self, kind):
        match self._container.get(f"{kind}Probe"):
            case {"httpGet": {"port": port, "path": path}, "timeoutSeconds": seconds}:
                return get(self.address, port_number(self.manifest, port), path, seconds)[0] == 200
            case {"tcpSocket": {"port": port}}:
                target = self.address, port_number(self.manifest, port)
                with suppress(OSError), socket.create_connection(target):
                    return True
                return False
            case other:
                assert other is None
                return True

    def send_signal(self, number):
        """Returns whether there was a process to take it."""
        # Below bwrap are the pod's PID 1 and, unless that is it, the container's process.
        with suppress(psutil.NoSuchProcess, IndexError):
            own = psutil.Process(self.runs[-1].popen.pid).children()[0]
            own = own.children()[0] if self._spec.get("shareProcessNamespace") else own
            own.send_signal(number)
            return True
        return False

    def terminate(self):
        if self.deadline is None:
            self.deadline = time.monotonic() + self._spec["terminationGracePeriodSeconds"]
            self.is_ready = False
            wait_for(lambda: self.send_signal(signal.SIGTERM) or self.exit_code is not None, "it")

    def look(self):
        """Probes it, restarts it or kills it, as is due."""
        if self.deadline is not None:
            if time.monotonic() > self.deadline:
                self.runs[-1].close()
        elif self.exit_code is None:
            self._has_started = self._has_started or self.passes("startup")
            self.is_ready = self._has_started and self.passes("readiness")
        elif self._spec["restartPolicy"] == "Always":
            assert len(self.runs) < 6, f"{self.name} keeps ending:\n{self.log}"
            self._start()

    def status(self):
        phase = "Running"
        if self.exit_code is not None and self._spec["restartPolicy"] == "Never":
            phase = "Failed" if self.exit_code else "Succeeded"
        return phase, self.is_ready

    def close(self):
        self.runs[-1].close()
        self.sandbox.close()
