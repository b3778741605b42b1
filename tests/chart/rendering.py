"""The chart, as helm renders it."""

import json
from functools import cache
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
    "models": {
        "model": {"maxModelLen": 4096},
        "moreModels": {
            "coder": {
                "name": "org/coder",
                "revision": "b" * 40,
                "servedName": 'no,a "b"',
                "maxModelLen": 2048,
                "lora": {"modules": {"sql": "/models/sql"}},
                "router": {"maxQueuedRequests": 2_000_000, "queueTimeout": 0, "ttftTargetMs": 500},
                "decode": {"replicas": 3, "gpus": 0, "resources": {"limits": {"memory": "9Gi"}}},
            },
            "small": {"name": "/models/small", "prefill": {"replicas": 0}},
        },
        "router": {"allowedModelPaths": ["/models", "hf:org"]},
    },
    # Its names and labels are ones that YAML would not take for text.
    "platform": {
        "fullnameOverride": "on",
        "commonLabels": {"team": "true", "cost": "1e3"},
        "podLabels": {"tier": "010"},
        "priorityClassName": "usual",
        "envFrom": [{"secretRef": {"name": "shared"}}],
        "initContainers": [{"name": "first", "image": "busybox", "args": ["a: b", "{{ c }}"]}],
        "serviceAccount": {"create": True, "annotations": {"role": "arn:aws:iam::1:role/a"}},
        "model": {"cache": {"existingClaim": "123"}},
        "ingress": {
            "enabled": True,
            "className": "nginx",
            "hosts": [{"host": "*.example.com"}],
            "tls": [{"secretName": "tls", "hosts": ["*.example.com"]}],
        },
        "router": {"autoscaling": {"enabled": True}},
        "decode": {
            "podLabels": {"tier": "hot"},
            "priorityClassName": "urgent",
            "runtimeClassName": "nvidia",
            "envFrom": [{"configMapRef": {"name": "own"}}],
            "initContainers": [{"name": "second", "image": "busybox"}],
            "podDisruptionBudget": {"maxUnavailable": "25%"},
        },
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


def render(values, namespace="default", flags=()):
    done = helm("template", RELEASE, CHART, "--namespace", namespace, *flags, values=values)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.safe_load_all(done.stdout) if each]


@cache
def rendered(variant):
    return render(VARIANTS[variant])


def refusal(values):
    done = helm("template", RELEASE, CHART, values=values)
    assert done.returncode != 0
    return done.stderr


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


def variables(pod):
    return {each["name"]: each.get("value") for each in container_of(pod)["env"]}


def port_number(pod, port):
    """None for a name that the pod does not have."""
    named = {each["name"]: each["containerPort"] for each in container_of(pod).get("ports", ())}
    return port if isinstance(port, int) else named.get(port)


def selects(labels, target):
    return labels.items() <= target["metadata"]["labels"].items()
