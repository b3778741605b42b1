"""The values that a platform's own rules ask of any chart."""

import shutil
from pathlib import Path

import pytest

from tests.chart.rendering import (
    CHART,
    MONITORED,
    NAME,
    RELEASE,
    VARIANTS,
    container_of,
    helm,
    merged,
    of_kind,
    pods_of,
    refusal,
    render,
    rendered,
    selects,
)

pytestmark = pytest.mark.usefixtures("needs_helm")

PLATFORM = VARIANTS["platform"]
GATEWAY = {"httpRoute": {"enabled": True, "parentRefs": [{"name": "edge"}], "hostnames": ["*.a.b"]}}
POOL = {"inferencePool": {"enabled": True, "endpointPicker": {"name": "picker"}}}


def by_role(objects):
    return {container_of(pod)["name"]: pod for pod in pods_of(objects).values()}


def test_labels_reach_every_object_and_pod_as_text_and_nothing_immutable():
    objects = render(merged(PLATFORM, MONITORED, GATEWAY, POOL))
    for own in (*objects, *pods_of(objects).values()):
        assert selects({"team": "true", "cost": "1e3"}, own)
    tiers = {role: pod["metadata"]["labels"]["tier"] for role, pod in by_role(objects).items()}
    assert tiers == dict.fromkeys(tiers, "010") | {"decode": "hot"}
    for workload in of_kind(objects, "Deployment", "StatefulSet").values():
        assert "team" not in str(
            [own for key, own in workload["spec"].items() if key != "template"]
        )


def test_a_roles_scheduling_replaces_the_shared_and_its_containers_and_sources_add_to_them():
    for role, pod in by_role(rendered("platform")).items():
        spec, is_decode = pod["spec"], role == "decode"
        assert spec["priorityClassName"] == ("urgent" if is_decode else "usual")
        assert spec.get("runtimeClassName") == ("nvidia" if is_decode else None)
        assert spec["serviceAccountName"] == "on"
        count = {"decode": 2, "redis": 0}.get(role, 1)
        assert len(container_of(pod).get("envFrom", ())) == count
        names = [own["name"] for own in spec.get("initContainers", ())]
        assert names == ["first", "second"][: 0 if role == "test" else count]


def test_each_workload_is_spread_by_its_own_pods_unless_told_otherwise():
    for workload in of_kind(rendered("sharded"), "Deployment", "StatefulSet").values():
        (spread,) = workload["spec"]["template"]["spec"]["topologySpreadConstraints"]
        assert spread["labelSelector"] == workload["spec"]["selector"]
    own = [{"maxSkew": 2, "topologyKey": "rack", "labelSelector": {}}]
    values = {"topologySpreadConstraints": [], "store": {"topologySpreadConstraints": own}}
    for role, pod in by_role(render(values)).items():
        assert pod["spec"].get("topologySpreadConstraints") == (own if role == "store" else None)


def test_each_image_is_pinned_by_its_own_digest():
    cpu, cuda = (f"sha256:{digit * 64}" for digit in "12")
    pods = by_role(render(VARIANTS["gpu"] | {"image": {"digest": cpu, "cudaDigest": cuda}}))
    del pods["redis"]
    for role, pod in pods.items():
        digest = cuda if role in ("prefill", "decode") else cpu
        assert container_of(pod)["image"] == f"kvrelay@{digest}"


def test_the_full_name_replaces_the_usual_one_everywhere():
    objects = render(merged(PLATFORM, MONITORED, GATEWAY, POOL))
    assert all(own["metadata"]["name"].partition("-")[0] == "on" for own in objects)
    assert NAME not in str(objects)


def test_an_existing_claim_is_the_cache_of_workers_and_routers():
    objects = rendered("platform")
    cache = {"name": "cache", "persistentVolumeClaim": {"claimName": "123"}}
    sharing = {
        role for role, pod in by_role(objects).items() if cache in pod["spec"].get("volumes", ())
    }
    assert sharing == {"router", "prefill", "decode"}
    sets = of_kind(objects, "StatefulSet").items()
    assert [name for name, own in sets if "volumeClaimTemplates" in own["spec"]] == ["on-store"]


def test_autoscaled_routers_have_no_count_of_their_own():
    objects = rendered("platform")
    ((name, scaler),) = of_kind(objects, "HorizontalPodAutoscaler").items()
    assert scaler["spec"]["scaleTargetRef"]["name"] == name
    assert "replicas" not in of_kind(objects, "Deployment")[name]["spec"]
    assert [own["resource"]["name"] for own in scaler["spec"]["metrics"]] == ["cpu"]


def test_each_way_in_leads_to_the_routers_http_port():
    objects = render(merged(PLATFORM, GATEWAY))
    assert {"name": "http", "port": 8000, "targetPort": "http"} in (
        of_kind(objects, "Service")["on"]["spec"]["ports"]
    )
    (rule,) = of_kind(objects, "Ingress")["on"]["spec"]["rules"]
    backend = {"service": {"name": "on", "port": {"name": "http"}}}
    assert rule["host"] == "*.example.com"
    assert rule["http"]["paths"] == [{"path": "/", "pathType": "Prefix", "backend": backend}]
    (rule,) = of_kind(objects, "HTTPRoute")["on"]["spec"]["rules"]
    assert rule["backendRefs"] == [{"name": "on", "port": 8000}]

    objects = render(GATEWAY | POOL)
    (rule,) = of_kind(objects, "HTTPRoute")[NAME]["spec"]["rules"]
    pool = of_kind(objects, rule["backendRefs"][0]["kind"])[rule["backendRefs"][0]["name"]]["spec"]
    chosen = [
        r for r, pod in by_role(objects).items() if selects(pool["selector"]["matchLabels"], pod)
    ]
    assert (chosen, pool["targetPorts"]) == (["router"], [{"number": 8000}])


def test_the_chart_renders_without_the_defaults_that_came_after_its_release(tmp_path):
    """That is what `helm upgrade --reuse-values` gives it."""
    chart = shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(Path(__file__).parents[1] / "released" / "0.1.0" / "values.yaml", chart)
    for values in ({}, VARIANTS["models"], GATEWAY | POOL):
        done = helm("template", RELEASE, chart, values=values)
        assert done.returncode == 0 and "<no value>" not in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"commonLabels": {"app.kubernetes.io/name": "x"}}, "commonLabels may not have"),
        ({"decode": {"podLabels": {"kvrelay/rank": "1"}}}, "decode.podLabels may not have"),
        ({"fullnameOverride": "a: b"}, "fullnameOverride"),
        ({"image": {"digest": f"sha256:{'1' * 64}"}, "decode": {"gpus": 1}}, "image.cudaDigest"),
        ({"serviceAccount": {"name": "a"}, "serviceAccountName": "b"}, "set only one"),
        ({"ingress": {"enabled": True}}, "needs ingress.hosts"),
        ({"httpRoute": {"enabled": True}}, "needs httpRoute.parentRefs"),
        ({"inferencePool": {"enabled": True}}, "endpointPicker.name"),
        ({"router": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "its maxReplicas"),
    ],
)
def test_values_that_cannot_work_are_refused_by_name(values, message):
    assert message in refusal(values)
