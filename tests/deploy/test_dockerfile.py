"""The `cpu` target's steps, followed in a clean environment. No image is built."""

import os
import sys
import tomllib

import pytest

from tests.cluster.harness import SAMPLED, run, tokens
from tests.deploy.dockerfile import ROOT, Builder, clean, read_stages


def usual_index():
    """torch comes from wherever pip gets everything else, unless TORCH_INDEX_URL is set."""
    configured = run("-m", "pip", "config", "get", "global.index-url", command=[sys.executable])
    given = os.environ.get("TORCH_INDEX_URL") or os.environ.get("PIP_INDEX_URL")
    return given or configured.stdout.strip() or "https://pypi.org/simple"


@pytest.mark.timeout(3600)
def test_cpu_target_installs_a_server_with_native_ops_and_its_page(launch, program, tmp_path):
    program("g++"), program("make")
    image = Builder(tmp_path, {"TORCH_INDEX_URL": usual_index()}).build("cpu")
    assert int(image.settings["USER"]) > 0
    command = [*clean(image.env), *image.settings["ENTRYPOINT"]]
    unguarded = run(*image.settings["CMD"], command=command, cwd=image.workdir)
    assert unguarded.returncode == 1 and "--api-key" in unguarded.stderr
    cluster = launch.serve(command=command)
    reply = cluster.client.generate(tokens(400), **SAMPLED)
    assert (reply.reproducible, reply.trace.pulled_tokens) == (True, 384)
    assert "Try a prompt" in cluster.http("/").text
    assert "kvrelay_replies_total" in cluster.http("/metrics").text
    cluster.assert_untroubled()


def test_cuda_target_builds_the_flash_attn_that_the_extra_asks_for():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    _, steps = read_stages()["build-cuda"]
    assert all(any(f'"{wanted}"' in rest for _, rest in steps) for wanted in extras["cuda"])


def test_cuda_target_has_tritons_compiler_and_looks_for_the_driver_where_gke_puts_it():
    _, steps = read_stages()["cuda"]
    assert any(word == "RUN" and " gcc " in rest for word, rest in steps)
    assert any("LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in rest for _, rest in steps)
    assert [rest for word, rest in steps if word == "USER"][-1] == "10001"
