"""What can be seen from the chart's renderings alone. tests/deploy runs them."""

import os
import re
from itertools import product
from unittest import mock

import pytest
import typer
import yaml

import kvrelay
from common.cluster.settings import DEFAULT_MODEL
from kvrelay_cli.flags import variable
from kvrelay_cli.main import make_app
from tests.chart.policies import allows
from tests.chart.rendering import (
    CHART,
    MONITORED,
    NAME,
    RELEASE,
    SHARDED,
    VARIANTS,
    container_of,
    helm,
    merged,
    of_kind,
    pods_of,
    render,
    rendered,
    variables,
)

pytestmark = pytest.mark.usefixtures("needs_helm")

COMMANDS = typer.main.get_command(make_app()).commands
STRANGER = {"metadata": {"labels": {}}}


def services_of(objects):
    return {n: p for n, p in pods_of(objects).items() if container_of(p)["command"] == ["kvrelay"]}


@pytest.mark.parametrize("variant", ["default", "gpu", "sharded", "models", "platform"])
def test_lint_passes(variant):
    done = helm("lint", "--strict", CHART, values=merged(VARIANTS[variant], MONITORED))
    assert done.returncode == 0, done.stdout


def test_chart_is_of_this_version_and_default_model():
    router = pods_of(rendered("default"))[f"{NAME}-router-0"]
    assert container_of(router)["image"] == f"kvrelay:{kvrelay.__version__}"
    assert variables(router)["KVRELAY_MODEL"] == DEFAULT_MODEL


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variable_is_a_flag_of_its_command_with_a_value_that_parses(variant):
    for pod in services_of(rendered(variant)).values():
        (role,) = container_of(pod)["args"]
        own = {n: v or "x" for n, v in variables(pod).items() if n.startswith("KVRELAY_")}
        with mock.patch.dict(os.environ, own):
            parsed = COMMANDS[role].make_context(role, []).params
        assert own.keys() <= set(map(variable, parsed)), role


def test_every_service_gets_the_redis_prefix():
    for variant, prefix in (("default", None), ("external-redis", "blue")):
        pods = services_of(rendered(variant)).values()
        assert {variables(pod).get("KVRELAY_REDIS_PREFIX") for pod in pods} == {prefix}


def test_only_routers_get_the_chat_template():
    for variant, expected in (("default", None), ("quantized", "/templates/chat.jinja")):
        for pod in services_of(rendered(variant)).values():
            is_router = container_of(pod)["args"] == ["router"]
            assert variables(pod).get("KVRELAY_CHAT_TEMPLATE") == (expected if is_router else None)


def test_redis_drops_stored_responses_before_it_reaches_its_memory_limit():
    for limit, expected in (("3Gi", "maxmemory 2048mb\n"), (None, "")):
        pods = pods_of(render({"redis": {"resources": {"limits": {"memory": limit}}}}))
        (script,) = container_of(pods[f"{NAME}-redis-0"])["args"]
        assert expected in script and ("maxmemory" in script) == bool(expected)


def test_every_service_with_a_model_gets_the_encoders_and_routers_get_the_origins():
    encoders = {
        "KVRELAY_EMBEDDING_MODEL": "org/embedder",
        "KVRELAY_EMBEDDING_REVISION": "a" * 40,
        "KVRELAY_RERANK_MODEL": "/models/reranker",
    }
    origins = {"KVRELAY_ALLOWED_ORIGINS": "https://a.example,https://b.example"}
    usual = services_of(rendered("default"))
    for name, pod in services_of(rendered("encoders")).items():
        (role,) = container_of(pod)["args"]
        added = {"store": {}, "router": encoders | origins}.get(role, encoders)
        assert variables(pod) == variables(usual[name]) | added


def test_routers_get_the_adapters_and_workers_the_memory_for_them():
    routers = {
        "KVRELAY_LORA_MODULES": f"poet=org/poet@{'a' * 40},sql=/models/sql",
        "KVRELAY_ALLOWED_LORA_PATHS": "/models,hf:org",
    }
    usual = services_of(rendered("default"))
    for name, pod in services_of(rendered("adapters")).items():
        (role,) = container_of(pod)["args"]
        added = {"store": {}, "router": routers}.get(role, {"KVRELAY_LORA_MEMORY": "2Gi"})
        assert variables(pod) == variables(usual[name]) | added


def test_every_service_with_a_model_gets_the_tokenizer_and_the_quantization():
    for variant, expected in (("default", (None, None)), ("quantized", ("org/original", "q4_0"))):
        for pod in services_of(rendered(variant)).values():
            found = tuple(map(variables(pod).get, ("KVRELAY_TOKENIZER", "KVRELAY_QUANTIZATION")))
            assert found == ((None, None) if container_of(pod)["args"] == ["store"] else expected)


@pytest.mark.parametrize(
    ("name", "revision"), [("org/model-GGUF:Q4_K_M", "a" * 40), ("/models/model.gguf", None)]
)
def test_a_gguf_model_changes_only_the_variables_that_name_it(name, revision):
    pods = pods_of(render({"model": {"name": name, "revision": "a" * 40}}))
    for role in ("router", "prefill", "decode"):
        pod, usual = (each[f"{NAME}-{role}-0"] for each in (pods, pods_of(rendered("default"))))
        assert variables(pod)["KVRELAY_MODEL"] == name
        assert variables(pod).get("KVRELAY_REVISION") == revision
        assert pod["metadata"]["labels"] == usual["metadata"]["labels"]


def test_the_guides_examples_render():
    guide = (CHART.parents[1] / "docs" / "deployment.md").read_text().replace("COMMIT", "a" * 40)
    examples = map(yaml.safe_load, re.findall(r"^```yaml\n(.*?)^```", guide, re.S | re.M))
    assert len(of_kind(render(merged(*examples)), "ScaledObject")) == 4


def test_grace_periods_outlast_the_drain():
    for pod in services_of(rendered("default")).values():
        own, saves = variables(pod), container_of(pod)["name"] == "store"
        drain = int(own.get("KVRELAY_DRAIN_DELAY", 0)) + int(own["KVRELAY_DRAIN_TIMEOUT"]) * (
            1 + saves
        )
        assert pod["spec"]["terminationGracePeriodSeconds"] > drain


def test_only_workers_get_gpus_and_the_cuda_image():
    for pod in services_of(rendered("gpu")).values():
        own = container_of(pod)
        is_worker = own["name"] in ("prefill", "decode")
        assert own["image"].endswith("-cuda") == is_worker
        assert own["resources"]["limits"].get("nvidia.com/gpu") == (1 if is_worker else None)


def test_no_volume_is_shared_and_a_stores_outlives_the_release():
    sets = of_kind(rendered("sharded"), "StatefulSet")
    for name, own in sets.items():
        (claim,) = own["spec"]["volumeClaimTemplates"]
        assert claim["spec"]["accessModes"] == ["ReadWriteOnce"], name
    kept = sets[f"{NAME}-store"]["spec"]["persistentVolumeClaimRetentionPolicy"]
    assert set(kept.values()) == {"Retain"}


def test_a_roles_variables_replace_shared_ones_and_stay_text():
    odd = 'a "b": {c} #d\n'
    values = {
        "env": {"KVRELAY_LOG_FORMAT": "text", "KVRELAY_MAX_MODEL_LEN": 1_000_000},
        "decode": {"env": {"KVRELAY_LOG_FORMAT": "json", "ODD": odd}},
    }
    pods = pods_of(render(values))
    prefill, decode = (variables(pods[f"{NAME}-{role}-0"]) for role in ("prefill", "decode"))
    assert (prefill["KVRELAY_LOG_FORMAT"], decode["KVRELAY_LOG_FORMAT"]) == ("text", "json")
    assert (decode["KVRELAY_MAX_MODEL_LEN"], decode["ODD"]) == ("1000000", odd)


def test_odd_ports_are_open_between_one_workers_ranks_and_to_nobody_else():
    objects = rendered("sharded")
    policies, pods = of_kind(objects, "NetworkPolicy").values(), pods_of(objects)

    def worker(name):
        found = re.fullmatch(rf"{NAME}-(prefill|decode)(?:-rank\d+)?-(\d+)", name)
        return found and found.groups()

    targets = [name for name in pods if name != f"{NAME}-test"]
    for source, target in product([*pods, "stranger"], targets):
        is_open = allows(policies, pods.get(source, STRANGER), pods[target], 43210)
        assert is_open == bool(worker(source) and worker(source) == worker(target)), (
            source,
            target,
        )


def test_ranks_on_gpus_need_the_network_policy_or_the_operators_word():
    def insecure_roles(objects):
        pods = services_of(objects).values()
        return {container_of(p)["name"] for p in pods if variables(p).get("KVRELAY_INSECURE")}

    on_gpus = merged(VARIANTS["gpu"], {"decode": {"tensorParallelSize": 2}})
    assert insecure_roles(render(on_gpus)) == {"decode"}
    no_policy = {"networkPolicy": {"enabled": False}}
    assert not insecure_roles(rendered("sharded")) | insecure_roles(render(SHARDED | no_policy))
    done = helm("template", RELEASE, CHART, values=on_gpus | no_policy)
    assert done.returncode != 0 and "decode.env.KVRELAY_INSECURE" in done.stderr
    own_word = {"decode": {"env": {"KVRELAY_INSECURE": True}}}
    assert insecure_roles(render(merged(on_gpus, no_policy, own_word))) == {"decode"}


def test_strangers_reach_only_the_routers_and_metrics():
    def open_ports(values):
        objects = render(values)
        policies = of_kind(objects, "NetworkPolicy").values()
        return {
            (container_of(pod)["name"], port["name"])
            for pod in pods_of(objects).values()
            for port in container_of(pod).get("ports", ())
            if allows(policies, STRANGER, pod, port["containerPort"])
        }

    metrics = {(role, "metrics") for role in ("router", "prefill", "decode", "store")}
    assert open_ports({}) == metrics | {("router", "http"), ("router", "grpc")}
    clients = [{"podSelector": {"matchLabels": {"app": "shop"}}}]
    assert not open_ports({"networkPolicy": {"clients": clients, "monitoring": []}})


@pytest.mark.parametrize("transport", ["grpc", "mooncake"])
def test_only_mooncake_opens_a_stores_other_ports_and_only_to_workers(transport):
    objects = render({"kvTransport": transport}) if transport != "grpc" else rendered("default")
    pods = {container_of(pod)["name"]: pod for pod in services_of(objects).values()}
    for role in ("prefill", "decode", "store"):
        assert variables(pods[role])["KVRELAY_KV_TRANSPORT"] == transport
    policies = of_kind(objects, "NetworkPolicy").values()
    sources = pods | {"stranger": STRANGER}
    admitted = {
        name for name, pod in sources.items() if allows(policies, pod, pods["store"], 15001)
    }
    assert admitted == ({"prefill", "decode"} if transport == "mooncake" else set())


def test_each_stage_has_an_autoscaler_and_no_count_of_its_own():
    objects = render(merged(SHARDED, MONITORED))
    sets = of_kind(objects, "StatefulSet")
    scalers = of_kind(objects, "ScaledObject").values()
    triggers = {s["spec"]["scaleTargetRef"]["name"]: s["spec"]["triggers"][0] for s in scalers}
    assert triggers.keys() == {name for name, own in sets.items() if "replicas" not in own["spec"]}
    assert len(triggers) == 4
    for name, trigger in triggers.items():
        if "-rank" in name:
            followed = dict(
                each.split("=") for each in trigger["metadata"]["podSelector"].split(",")
            )
            assert followed == sets[name.partition("-rank")[0]]["spec"]["selector"]["matchLabels"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("decode.replicas=0", "decode.replicas"),
        ("decode.replica=3", "replica"),
        ("store.memory=2GB", "store.memory"),
        ("store.memory=8Gi", "store.resources.limits.memory of at least 9472Mi"),
        ("store.disk=1Ti", "exceeds 85% of store.volume.size"),
        ("store.replicas=0", "prefill workers need a store"),
        ("model.revision=main", "a commit of 40 hex digits"),
        ("model.name=org/other", "set it to a commit of org/other"),
        ("model.name=org/other:Q4_K_M", "set it to a commit of org/other\n"),
        ("model.name=model.gguf", "needs its absolute path"),
        ("model.quantization=q5_0", "model.quantization"),
        ("decode.autoscaling.enabled=true", "needs monitoring.prometheusUrl"),
    ],
)
def test_a_bad_value_is_refused_by_name(setting, message):
    done = helm("template", RELEASE, CHART, "--set", setting, values={})
    assert done.returncode != 0
    # helm 3 writes a value's path with dots, and helm 4 with slashes.
    assert message in done.stderr or message.replace(".", "/") in done.stderr, done.stderr
