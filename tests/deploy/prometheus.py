"""A real Prometheus, set up as the operator would from the chart's objects."""

import json
import subprocess
from urllib.parse import urlencode

from tests.chart.rendering import of_kind, port_number, selects
from tests.cluster.harness import HOST, free_port
from tests.cluster.scraping import get


def promtool(*arguments, stdin=None):
    done = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def write_rules(objects, path):
    (rules,) = of_kind(objects, "PrometheusRule").values()
    path.write_text(json.dumps(rules["spec"]))
    return path


def _targets(objects, node):
    (monitor,) = (each["spec"] for each in of_kind(objects, "ServiceMonitor").values())
    for service in node.namespace.all("services").values():
        if selects(monitor["selector"]["matchLabels"], service):
            job = service["metadata"]["labels"][monitor["jobLabel"]]
            ports = {port["name"]: port["targetPort"] for port in service["spec"]["ports"]}
            for pod in node.endpoints(service):
                for endpoint in monitor["endpoints"]:
                    port = port_number(pod.manifest, ports[endpoint["port"]])
                    labels = {"job": job, "namespace": node.namespace.name, "pod": pod.name}
                    yield {"targets": [f"{pod.address}:{port}"], "labels": labels}


class Prometheus:
    def __init__(self, launch, program, objects, node):
        self._port, folder = free_port(), launch.folder
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(write_rules(objects, folder / "rules.json"))],
            "scrape_configs": [{"job_name": "pods", "static_configs": [*_targets(objects, node)]}],
        }
        (folder / "prometheus.json").write_text(json.dumps(config))
        self._process = launch.start(
            program("prometheus"),
            f"--config.file={folder / 'prometheus.json'}",
            f"--storage.tsdb.path={folder / 'samples'}",
            f"--web.listen-address={HOST}:{self._port}",
        )

    def query(self, expression):
        """Its series' labels and values; none while Prometheus starts."""
        assert self._process.popen.poll() is None, self._process.log
        status, text = get(HOST, self._port, f"/api/v1/query?{urlencode({'query': expression})}")
        if status in (None, 503):
            return []
        assert status == 200, text
        return [(s["metric"], float(s["value"][1])) for s in json.loads(text)["data"]["result"]]
