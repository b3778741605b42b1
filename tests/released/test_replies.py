"""A reply has the bits that it had in each release, on every instruction set."""

from contextlib import closing, contextmanager
from functools import cache
from itertools import cycle, product

import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from tests.cluster.harness import HOST, KVRELAY, REAL_MODEL, as_flags, free_port, wait_for
from tests.engine.decoders import KERNELS
from tests.released import RELEASES, stored
from tests.released.models import STORED, build_model
from tests.released.replies import changed, recorded, whole_digest

ISAS = list(dict.fromkeys(name.partition("_")[0] for name in KERNELS))
VARIANTS = list(recorded(RELEASES[-1])["tiny"])
MANY_GUESSED = 30  # of 200 tokens. A sound head gets about 80, and one that is misread hardly any


@pytest.fixture(scope="module")
def decoding(module_launch, release):
    """Puts one decode worker behind a router. Models with one tokenizer share the router."""

    @cache
    def router(family):
        module_launch.model, port = build_model(release, family, module_launch.folder), free_port()
        return module_launch.router(peers=f"{HOST}:{port}"), port

    @contextmanager
    def serve(model, **settings):
        cluster, port = router("idefics3" if model.name == "idefics3" else "llama")
        flags = as_flags(grpc_port=port, served_model_name="tiny", kv_cache_memory="16MiB")
        command = [*KVRELAY, "decode", model, *flags, *as_flags(**settings)]
        with closing(module_launch.start(*command)) as worker:

            def is_found():
                assert worker.popen.poll() is None, worker.log
                ready = cluster.workers("decode", "ready") if cluster.readiness() == 200 else []
                return worker.popen.pid in [own["pid"] for own in ready]

            wait_for(is_found, "the worker")
            yield cluster

    return serve


def _expected(release, variant):
    return recorded(release)["tiny"].get(variant) or pytest.skip("it is newer than this release")


# Each family, and int8 once. The instruction sets take turns, and the next test has every pair.
_BRIEF = [own for own in VARIANTS if own.endswith("-auto") or own == "llama-int8"]


@pytest.mark.parametrize(("variant", "isa"), list(zip(_BRIEF, cycle(ISAS))))
def test_family_replies_as_released(decoding, release, tmp_path, variant, isa):
    expected, (family, dtype) = _expected(release, variant), variant.split("-")
    model = build_model(release, family, tmp_path)
    with decoding(model, kv_cache_dtype=dtype, isa=isa) as cluster:
        assert cluster.worker("decode")["isa"] == isa
        assert not changed(cluster.client, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "isa"), list(product(VARIANTS, ISAS)))
def test_family_replies_as_released_through_a_whole_cluster(launch, release, variant, isa):
    expected, (family, dtype) = _expected(release, variant), variant.split("-")
    model = build_model(release, family, launch.folder)
    cluster = launch.serve(model, kv_cache_dtype=dtype, isa=isa, min_prefill_tokens=1)
    assert [cluster.worker(role)["isa"] for role in ("prefill", "decode")] == [isa, isa]
    assert not changed(cluster.client, expected)
    cluster.assert_untroubled()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("isa", ISAS)
def test_default_model_replies_as_released(launch, release, isa):
    """tests/cluster/test_reproducible.py has this check for `make test`."""
    released = recorded(release)
    cluster = launch.serve(REAL_MODEL, revision=released["revision"], isa=isa)
    assert not changed(cluster.client, released["default"])
    cluster.assert_untroubled()


def test_last_bit_of_one_weight_changes_every_digest(decoding, release, tmp_path):
    expected, model = _expected(release, "llama-auto"), build_model(release, "llama", tmp_path)
    weights = bytearray((path := model / "model.safetensors").read_bytes())
    weights[-2] ^= 1  # the final norm's last gain
    path.write_bytes(weights)
    with decoding(model) as cluster:
        assert changed(cluster.client, expected) == list(expected)


def _guess(decoding, model, head):
    """The reply's digest, and how many of its tokens the head guessed."""
    with decoding(model, speculate=head) as cluster:
        reply = cluster.client.generate("Guess", **stored.GUESSABLE)
        return whole_digest(reply), cluster.counters("decode")["speculation_accepted_tokens"]


def test_released_head_guesses_well_and_changes_no_reply(decoding, release, tmp_path):
    model = build_model(release, STORED, tmp_path)
    reply, guessed = _guess(decoding, model, release / "head.safetensors")
    assert reply == stored.recorded(release)["guessable"]
    assert guessed > MANY_GUESSED


@pytest.mark.slow
def test_head_that_is_misread_guesses_badly(decoding, release, tmp_path):
    model, head = build_model(release, STORED, tmp_path), tmp_path / "head.safetensors"
    with safe_open(release / head.name, "numpy") as file:
        tensors, notes = {key: file.get_tensor(key) for key in list(file.keys())}, file.metadata()
    tensors["eh_proj.weight"] = np.hstack(np.hsplit(tensors["eh_proj.weight"], 2)[::-1])
    save_file(tensors, head, notes)
    assert _guess(decoding, model, head)[1] < MANY_GUESSED
