"""The chart, installed into a real API server at the `restricted` pod security level."""

import subprocess

import pytest
import yaml

from tests.chart.rendering import CHART, NAME, SHARDED, VARIANTS, merged, of_kind, pods_of, render
from tests.cluster.harness import wait_for

ROOT = CHART.parents[1]
RELEASED_COMMIT, RELEASED_VALUES = "8a90ce4", ROOT / "tests" / "released" / "0.1.0"


@pytest.fixture(scope="module", autouse=True)
def _classes(control_plane):
    """Those that the values name, without which no pod would be admitted."""
    for name in ("usual", "urgent"):
        body = {"metadata": {"name": name}, "value": 1}
        control_plane.succeed("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", body)
    body = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    control_plane.succeed("POST", "/apis/node.k8s.io/v1/runtimeclasses", body)


@pytest.mark.parametrize("variant", VARIANTS)
def test_install_draws_no_warning_and_every_pod_is_admitted(control_plane, variant):
    namespace = control_plane.namespace(f"with-{variant}")
    objects = render(VARIANTS[variant], namespace.name)
    assert namespace.install(VARIANTS[variant]) == ""
    (test,) = of_kind(objects, "Pod").values()
    control_plane.succeed("POST", namespace.path("pods?fieldValidation=Strict"), test)
    wait_for(lambda: len(namespace.all("pods")) == len(pods_of(objects)), "every pod")


def test_a_pod_that_may_be_root_draws_a_warning(control_plane):
    values = {"podSecurityContext": {"runAsNonRoot": False}}
    assert "would violate PodSecurity" in control_plane.namespace("lax").install(values)


def test_an_upgrade_keeps_the_secrets_and_may_add_ranks_and_gpus(control_plane):
    namespace = control_plane.namespace("upgraded")
    namespace.install({})
    before = namespace.all("secrets")[NAME]["data"]
    assert len(set(before.values())) == 3
    assert namespace.install({"decode": {"tensorParallelSize": 3, "gpus": 1}}) == ""
    assert namespace.all("secrets")[NAME]["data"] == before


@pytest.mark.parametrize("name", ["values", "values-gpu"])
def test_the_released_chart_is_upgraded_in_place(control_plane, tmp_path, name):
    archive = ["git", "archive", "--output", tmp_path / "chart.tgz", "--prefix", "kvrelay/"]
    subprocess.run([*archive, f"{RELEASED_COMMIT}:k8s/kvrelay"], cwd=ROOT, check=True)
    values = yaml.safe_load((RELEASED_VALUES / f"{name}.yaml").read_text())
    values = merged(values, SHARDED) if name == "values-gpu" else values
    namespace = control_plane.namespace(f"released-{name}")

    def workloads():
        found = namespace.all("statefulsets", "apps") | namespace.all("deployments", "apps")
        return {name: own["metadata"]["uid"] for name, own in found.items()}

    namespace.install(values, tmp_path / "chart.tgz")
    before = workloads()
    assert namespace.install(values) == ""
    assert workloads().items() <= before.items()
    # A stage's ranks now share a pod.
    gone = {name.removeprefix(f"{NAME}-prefill-rank") for name in before.keys() - workloads()}
    assert gone == (set("1245") if name == "values-gpu" else set())

    labels = {"commonLabels": {"team": "a"}, "podLabels": {"tier": "b"}}
    assert namespace.install(merged(values, VARIANTS["models"], labels)) == ""
    with pytest.raises(AssertionError, match=r"Forbidden|immutable"):
        namespace.install(merged(values, {"model": {"cache": {"size": "1Ti"}}}))
