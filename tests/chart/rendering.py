"""The chart, as helm renders it."""

import json
from pathlib import Path

import yaml

from tests.cluster.harness import run

CHART = Path(__file__).parents[2] / "k8s" / "kvrelay"
RELEASE = "llm"
NAME = f"{RELEASE}-kvrelay"

MONITORED = {
    "monitoring": {
        "serviceMonitor": True,
        "alerts": True,
        "dashboard": True,
        "prometheusUrl": "http://prometheus.monitoring:9090",
    },
    "prefill": {"autoscaling": {"enabled": True}},
    "decode": {"autoscaling": {"enabled": True}},
}
SHARDED = {
    "prefill": {"pipelineParallelSize": 2, "tensorParallelSize": 3},
    "decode": {"pipelineParallelSize": 2},
}
OWN_SECRETS = {
    "auth": {"existingSecret": "keys", "tenantsSecret": "tenants", "clusterTlsSecret": "tls"},
    "model": {"tokenSecret": "hub", "cache": {"persistent": False}},
}
VARIANTS = {
    "default": {},
    "gpu": yaml.safe_load((CHART / "values-gpu.yaml").read_text()),
    "sharded": SHARDED,
    "external-redis": {"redis": {"externalSecret": "redis", "prefix": "blue"}},
    "colocated": {"prefill": {"replicas": 0}, "store": {"replicas": 0}},
    "own-secrets": OWN_SECRETS,
    "adapters": {
        "lora": {
            "modules": {"sql": "/models/sql", "poet": f"org/poet@{'a' * 40}"},
            "allowedPaths": ["/models", "hf:org"],
            "memory": "2Gi",
        }
    },
    "encoders": {
        "embeddingModel": {"name": "org/embedder", "revision": "a" * 40},
        "rerankModel": {"name": "/models/reranker"},
        "router": {"allowedOrigins": ["https://a.example", "https://b.example"]},
    },
    "quantized": {
        "model": {
            "tokenizer": "org/original",
            "quantization": "q4_0",
            "chatTemplate": "/templates/chat.jinja",
        }
    },
}


def merged(*several):
    result = {}
    for values in several:
        for key, value in values.items():
            is_map = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if is_map else value
    return result


def helm(*arguments, values, env=None):
    return run(*arguments, "--values", "-", command=["helm"], stdin=json.dumps(values), env=env)


def render(values, namespace="default"):
    done = helm("template", RELEASE, CHART, "--namespace", namespace, values=values)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def of_kind(objects, *kinds):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] in kinds}


def pods_of(objects):
    """The pods that the workloads' controllers would make, and the test's."""
    pods = of_kind(objects, "Pod")
    for name, workload in of_kind(objects, "Deployment", "StatefulSet").items():
        template = workload["spec"]["template"]
        for index in range(workload["spec"].get("replicas", 1)):
            is_set = workload["kind"] == "StatefulSet"
            own = {"apps.kubernetes.io/pod-index": str(index)} if is_set else {}
            pods[f"{name}-{index}"] = merged(template, {"metadata": {"labels": own}})
    return pods


def container_of(pod):
    (only,) = pod["spec"]["containers"]
    return only


def port_number(pod, port):
    """None for a name that the pod does not have."""
    named = {each["name"]: each["containerPort"] for each in container_of(pod).get("ports", ())}
    return port if isinstance(port, int) else named.get(port)


def selects(labels, target):
    return labels.items() <= target["metadata"]["labels"].items()
