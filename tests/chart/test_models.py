"""Several models in one release, and the pods of a sharded worker."""

import json
import re
from itertools import combinations, product

import pytest

from common.cluster.more_models import MoreModels, settings_for
from common.cluster.settings import ModelSettings, RouterSettings
from tests.chart.policies import allows
from tests.chart.rendering import (
    MONITORED,
    NAME,
    SHARDED,
    VARIANTS,
    container_of,
    merged,
    of_kind,
    pods_of,
    refusal,
    render,
    rendered,
    selects,
    variables,
)

pytestmark = pytest.mark.usefixtures("needs_helm")

MODELS = VARIANTS["models"]


def further_settings(objects):
    """What a router makes of its variables."""
    own = variables(pods_of(objects)[f"{NAME}-router-0"])
    first = ModelSettings(max_model_len=int(own["KVRELAY_MAX_MODEL_LEN"])), RouterSettings()
    entries = MoreModels(more_models=own["KVRELAY_MORE_MODELS"]).entries()
    return [[settings_for(entry, settings) for settings in first] for entry in entries]


def test_routers_and_workers_agree_on_each_model():
    objects = rendered("models")
    (coder, queue), (small, _) = further_settings(objects)
    assert (queue.max_queued_requests, queue.queue_timeout, queue.ttft_target_ms) == (2e6, 0, 0.5e3)
    assert queue.lora_modules == "sql=/models/sql"
    assert (coder.names, coder.max_model_len, small.max_model_len) == (("no", 'a "b"'), 2048, None)
    for key, model in (("coder", coder), ("small", small)):
        own = variables(pods_of(objects)[f"{NAME}-{key}-decode-0"])
        for name in ("model", "revision", "served_model_name", "max_model_len"):
            value = getattr(model, name)
            assert own.get(f"KVRELAY_{name.upper()}") == (value and str(value))


def test_a_further_model_inherits_the_workers_values_but_nothing_of_the_first_model():
    only_the_firsts = {
        "env": {"KVRELAY_SERVED_MODEL_NAME": "first", "KVRELAY_THREADS": 3},
        "decode": {
            "env": {"KVRELAY_SPECULATE": "org/drafter", "KVRELAY_MAX_NUM_SEQS": 9},
            "nodeSelector": {"pool": "large"},
        },
        "moreModels": {"coder": {"decode": {"nodeSelector": {}}}},
    }
    others = (VARIANTS[name] for name in ("gpu", "encoders", "quantized"))
    pods = pods_of(render(merged(*others, MODELS, only_the_firsts)))
    first, coder, small = (pods[f"{NAME}-{key}decode-0"] for key in ("", "coder-", "small-"))
    assert {name for name, _ in variables(first).items() - variables(small).items()} == {
        f"KVRELAY_{name}"
        for name in (
            *("MODEL", "REVISION", "SERVED_MODEL_NAME", "TOKENIZER", "QUANTIZATION", "SPECULATE"),
            *("MAX_MODEL_LEN", "EMBEDDING_MODEL", "EMBEDDING_REVISION", "RERANK_MODEL"),
        )
    }
    assert variables(small).keys() < variables(first).keys()
    assert container_of(small)["resources"] == container_of(first)["resources"]
    assert container_of(coder)["resources"] == {"limits": {"memory": "9Gi"}}
    assert [pod["spec"].get("nodeSelector") for pod in (small, coder)] == [{"pool": "large"}, None]
    assert f"{NAME}-small-prefill-0" not in pods and f"{NAME}-coder-decode-2" in pods


def test_adding_models_changes_no_worker_of_the_first_and_null_takes_one_away():
    alone = of_kind(render(MODELS | {"moreModels": {}}), "StatefulSet")
    fewer = of_kind(render(merged(MODELS, {"moreModels": {"small": None}})), "StatefulSet")
    assert fewer.keys() - alone.keys() == {f"{NAME}-coder-prefill", f"{NAME}-coder-decode"}
    assert all(fewer[name] == own for name, own in alone.items())


def test_no_two_workloads_or_budgets_select_the_same_pod():
    objects = render(merged(MODELS, SHARDED))
    pods = pods_of(objects)
    del pods[f"{NAME}-test"], pods[f"{NAME}-redis-0"]
    for kinds in (("Deployment", "StatefulSet"), ("PodDisruptionBudget",)):
        selectors = [
            o["spec"]["selector"]["matchLabels"] for o in of_kind(objects, *kinds).values()
        ]
        for name, pod in pods.items():
            assert sum(selects(own, pod) for own in selectors) == 1, name


def test_every_models_workers_reach_stores_and_redis_and_only_routers_reach_them():
    objects = rendered("models")
    policies, pods = of_kind(objects, "NetworkPolicy").values(), pods_of(objects)
    router, store, redis = (pods[f"{NAME}-{role}-0"] for role in ("router", "store", "redis"))
    workers = [pod for pod in pods.values() if container_of(pod)["name"] in ("prefill", "decode")]
    for worker in workers:
        assert allows(policies, router, worker, 50051) and allows(policies, worker, store, 50051)
        assert allows(policies, worker, redis, 6379)
    assert not any(allows(policies, *pair, 50051) for pair in product([store, *workers], workers))


def test_each_pool_scales_on_its_own_pods_alone():
    own_range = {"moreModels": {"coder": {"decode": {"autoscaling": {"maxReplicas": 20}}}}}
    objects = render(merged(MODELS, MONITORED, own_range))
    scalers, pods = of_kind(objects, "ScaledObject"), pods_of(objects)
    for name, scaler in scalers.items():
        (pattern,) = re.findall('pod=~"(.*?)"', scaler["spec"]["triggers"][0]["metadata"]["query"])
        assert [pod for pod in pods if re.fullmatch(pattern, pod)] == [f"{name}-0"]
    most = [scalers[f"{NAME}-{key}decode"]["spec"]["maxReplicaCount"] for key in ("", "coder-")]
    assert (len(scalers), most) == (6, [8, 20])


def test_helm_test_asks_every_model():
    assert json.loads(container_of(pods_of(rendered("models"))[f"{NAME}-test"])["args"][-1]) == [
        {"model": "", "split": True},
        {"model": "no", "split": True},
        {"model": "/models/small", "split": False},
    ]


@pytest.mark.parametrize(
    ("shape", "gpus", "first_ranks"),
    [
        ({"tensorParallelSize": 4}, 4, [0]),
        ({"tensorParallelSize": 4, "gpus": 4}, 4, [0]),
        ({"tensorParallelSize": 4, "pipelineParallelSize": 2}, 4, [0, 4]),
        ({"tensorParallelSize": 2, "ranksPerPod": 1}, 1, [0, 1]),
    ],
)
def test_a_pod_runs_a_stages_ranks_with_a_gpu_for_each(shape, gpus, first_ranks):
    pods = pods_of(render(merged(VARIANTS["gpu"], {"decode": {"replicas": 1} | shape})))
    own = [pod for name, pod in pods.items() if "decode" in name]
    assert [int(variables(pod).get("KVRELAY_RANK", 0)) for pod in own] == first_ranks
    for pod in own:
        assert container_of(pod)["resources"]["limits"]["nvidia.com/gpu"] == gpus
        assert int(variables(pod).get("KVRELAY_LOCAL_RANKS", 1)) == gpus
        assert {"name": "shm", "mountPath": "/dev/shm"} in container_of(pod)["volumeMounts"]
        assert ("affinity" in pod["spec"]) == (len(own) > 1)


def test_resources_are_those_of_one_rank_as_they_were_released():
    requests = {"cpu": "1500m", "memory": "1.5Gi", "ephemeral-storage": "2000000Ki"}
    decode = {"replicas": 1, "resources": {"requests": requests, "limits": {"cpu": 2}}}

    def resources(**shape):
        pods = pods_of(render({"decode": decode | {"tensorParallelSize": 4} | shape}))
        return container_of(pods[f"{NAME}-decode-0"])["resources"]

    together, apart = resources(), resources(ranksPerPod=1)
    assert together["requests"] == {
        "cpu": "6000m",
        "memory": "6Gi",
        "ephemeral-storage": "8000000Ki",
    }
    assert (together["limits"]["cpu"], apart["limits"]["cpu"]) == ("8", 2)
    assert apart["requests"] == requests


def test_an_old_cluster_gets_an_affinity_that_it_understands():
    def terms(version):
        pod = pods_of(render(SHARDED, flags=("--kube-version", version)))[f"{NAME}-decode-0"]
        return json.dumps(pod["spec"]["affinity"]["podAffinity"])

    assert "matchLabelKeys" in terms("1.31.2-gke.1")
    assert "matchLabelKeys" not in terms("1.28.0") and "hostname" not in terms("1.28.0")


def test_the_pods_of_two_models_sharded_workers_do_not_reach_each_other():
    objects = render(merged(MODELS, SHARDED))
    policies, pods = of_kind(objects, "NetworkPolicy").values(), pods_of(objects)
    names = [f"{NAME}-{own}-0" for own in ("coder-decode", "coder-decode-rank1", "decode")]
    pairs = combinations((pods[name] for name in names), 2)
    assert [allows(policies, *pair, 43210) for pair in pairs] == [True, False, False]
    assert variables(pods[names[1]])["KVRELAY_GROUP_ADDRESS"].startswith(f"{NAME}-coder-decode-$")


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({"b": {"name": "org/b"}}, "moreModels.b.revision"),
        ({"b": {"name": "/b"}, "c": {"name": "/c", "servedName": "c, /b"}}, "both serve the name"),
        ({"b": {"name": "/b", "decode": {"replica": 1}}}, "replica"),
        ({"Big_One": {"name": "/b"}}, "Big_One"),
        ({"b" * 40: {"name": "/b"}}, "shorten the key"),
        ({"b": {"name": "/b", "decode": {"ranksPerPod": 2}}}, "b.decode.ranksPerPod of 2"),
    ],
)
def test_a_bad_model_is_refused_by_name(models, message):
    assert message in refusal({"moreModels": models})
