"""Where a real kube-scheduler puts the chart's pods, among nodes that exist only as objects."""

import pytest

from tests.chart.rendering import NAME, VARIANTS, merged
from tests.cluster.harness import wait_for
from tests.deploy.control_plane import ControlPlane

VALUES = {
    "model": {"cache": {"persistent": False}},
    "router": {"replicas": 6},
    "prefill": {"replicas": 0},
    "decode": {"replicas": 6},
    "store": {"replicas": 0},
}


@pytest.fixture
def plane(launch, program):
    """One of its own, since the other tests count on pods that no node has."""
    plane = ControlPlane(launch, program)
    plane.start_scheduler(launch, program)
    room = {"cpu": "32", "memory": "256Gi", "pods": "99", "nvidia.com/gpu": "8"}
    for name in ("a1", "a2", "a3", "a4", "a5", "b1"):
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, "rack": name[0]}}
        node = {"metadata": metadata, "status": {"capacity": room, "allocatable": room}}
        plane.succeed("POST", "/api/v1/nodes", node)
        plane.succeed("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})
    return plane


def nodes_of(namespace, values, pods):
    assert namespace.install(values) == ""

    def placed():
        nodes = {name: pod["spec"].get("nodeName") for name, pod in namespace.all("pods").items()}
        return len(nodes) == pods and all(nodes.values()) and nodes

    return wait_for(placed, "every pod to have a node")


def test_a_constraint_with_no_selector_spreads_its_own_workload(plane):
    by_rack = {"maxSkew": 1, "topologyKey": "rack", "whenUnsatisfiable": "DoNotSchedule"}
    values = merged(VALUES, {"router": {"topologySpreadConstraints": [by_rack]}})
    nodes = nodes_of(plane.namespace("racks"), values, 13)
    assert sorted(node[0] for name, node in nodes.items() if "router" in name) == [*"aaabbb"]
    assert len({node for name, node in nodes.items() if "decode" in name}) == 6, nodes


def test_a_workers_stages_share_a_node(plane):
    shape = {"decode": {"pipelineParallelSize": 2, "tensorParallelSize": 2}}
    nodes = nodes_of(plane.namespace("stages"), merged(VARIANTS["gpu"], VALUES, shape), 19)
    for worker in range(6):
        assert nodes[f"{NAME}-decode-{worker}"] == nodes[f"{NAME}-decode-rank2-{worker}"], nodes
