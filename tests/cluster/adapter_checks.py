"""Adapters for the tiny model, and requests for them."""

import shutil

import pytest

from tests.cluster.harness import SAMPLED, new_salt, tokens

PROMPT = tokens(300, seed=3)


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, tiny_model):
    """A folder with the adapters a, b and c, which are of one size."""
    from tests.tiny_adapters import save_adapter

    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("abc"):
        save_adapter(tiny_model, folder / name, seed)
    return folder


def copy_of(adapters, name, new_name):
    return shutil.copytree(adapters / name, adapters / new_name, dirs_exist_ok=True)


def ask(cluster, model, prompt=PROMPT, **options):
    """Unless it is given a salt, no cache has the prompt."""
    options = SAMPLED | {"cache_salt": new_salt()} | options
    return cluster.client.generate(prompt, model=model, **options)


def in_memory(cluster, role):
    return [set(own["adapter_cache"]["digests"]) for own in cluster.workers(role, "ready")]
