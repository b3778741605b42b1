"""A real etcd, kube-apiserver and kube-controller-manager."""

import json
import secrets
import ssl
from contextlib import closing, suppress
from http.client import HTTPSConnection

from tests.chart.rendering import CHART, RELEASE, helm
from tests.cluster.certificates import make_certificates
from tests.cluster.harness import HOST, as_flags, free_port, wait_for

_CONTROLLERS = "deployment,replicaset,statefulset,serviceaccount"


class ControlPlane:
    def __init__(self, launch, program):
        folder, self._port, self._token = launch.folder, free_port(), secrets.token_hex(16)
        own = make_certificates(program("openssl"), folder)
        self._trust = ssl.create_default_context(cafile=own.authority)
        etcd, peer = (f"http://{HOST}:{free_port()}" for _ in range(2))
        urls = {"listen_client_urls": etcd, "advertise_client_urls": etcd, "listen_peer_urls": peer}
        launch.start(program("etcd"), *as_flags(data_dir=folder / "etcd", **urls))
        (folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        flags = as_flags(
            etcd_servers=etcd,
            bind_address=HOST,
            advertise_address=HOST,
            endpoint_reconciler_type="none",
            secure_port=self._port,
            tls_cert_file=own.certfile,
            tls_private_key_file=own.keyfile,
            token_auth_file=folder / "tokens.csv",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=own.certfile,
            service_account_signing_key_file=own.keyfile,
            service_cluster_ip_range="10.96.0.0/16",
        )
        self._server = launch.start(program("kube-apiserver"), *flags)
        wait_for(self._is_ready, "kube-apiserver", 180)
        self._config = self._write_config(folder / "kubeconfig", own.authority)
        flags = as_flags(kubeconfig=self._config, controllers=_CONTROLLERS, secure_port=0)
        launch.start(program("kube-controller-manager"), "--leader-elect=false", *flags)
        program("helm")

    def start_scheduler(self, launch, program):
        flags = as_flags(kubeconfig=self._config, secure_port=0)
        launch.start(program("kube-scheduler"), "--leader-elect=false", *flags)

    def _is_ready(self):
        assert self._server.popen.poll() is None, self._server.log
        with suppress(OSError):
            return self.call("GET", "/readyz").status == 200

    def _write_config(self, path, authority):
        server = {"server": f"https://{HOST}:{self._port}", "certificate-authority": str(authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "own",
            "clusters": [{"name": "own", "cluster": server}],
            "users": [{"name": "own", "user": {"token": self._token}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        }
        path.touch(mode=0o600)
        path.write_text(json.dumps(config))
        return path

    def call(self, method, path, body=None):
        """The response, with its body in `text`."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        with closing(HTTPSConnection(HOST, self._port, timeout=60, context=self._trust)) as own:
            own.request(method, path, body and json.dumps(body), headers)
            response = own.getresponse()
            response.text = response.read().decode()
            return response

    def succeed(self, method, path, body=None):
        response = self.call(method, path, body)
        assert response.status < 300 and not response.getheader("warning"), response.text
        return json.loads(response.text)

    def namespace(self, name):
        """A new one at the `restricted` level."""
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")
        }
        self.succeed("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        own = Namespace(self, name, {"KUBECONFIG": str(self._config)})
        wait_for(lambda: own.all("serviceaccounts"), "the default service account")
        return own


class Namespace:
    def __init__(self, plane, name, env):
        self.plane, self.name, self.env = plane, name, env

    def path(self, resource, group=None):
        return f"/{f'apis/{group}' if group else 'api'}/v1/namespaces/{self.name}/{resource}"

    def all(self, resource, group=None):
        items = self.plane.succeed("GET", self.path(resource, group))["items"]
        return {each["metadata"]["name"]: each for each in items}

    def add_secret(self, name, texts):
        body = {"metadata": {"name": name}, "stringData": texts}
        self.plane.succeed("POST", self.path("secrets"), body)

    def install(self, values, chart=CHART):
        """Or upgrades. Returns what helm warned of."""
        arguments = ("upgrade", "--install", RELEASE, chart, "--namespace", self.name)
        done = helm(*arguments, values=values, env=self.env)
        assert done.returncode == 0, done.stderr
        return done.stderr
