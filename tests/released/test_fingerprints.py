"""A model keeps its fingerprint, so its stored blocks stay valid and old workers share with new.

The digests here are those of release 0.1.0.
"""

import hashlib
import json
from dataclasses import fields, is_dataclass, make_dataclass, replace

import pytest

from common.engine.selftest.numerics import model_numerics, numerics_digest
from common.model.edits import with_layers
from common.model.families import read_spec
from common.model.identity import spec_identity
from tests.engine.decoders import native_ops
from tests.released import RELEASES

IDENTITIES = [
    ("deepseek_v2", {}, "fde916167808380f"),
    ("deepseek_v3", {}, "9736bacd5f318582"),
    ("gpt2", {}, "db270405b3010d6b"),
    ("granite", {}, "48c2408f7e819241"),
    ("granitemoe", {}, "e3d137d1944a2fa9"),
    ("idefics3", {}, "c4f5b93d09d81b8f"),
    ("llama", {}, "6336333c8810ef2e"),
    ("mistral", {}, "b1f6c8c283803d1a"),
    ("mixtral", {}, "5bf64442157408cf"),
    ("qwen2", {}, "889791d91b767afb"),
    ("qwen3", {}, "4ffdd2c946d663b1"),
    ("qwen3_moe", {}, "895cd5a0309843fb"),
    ("stored", {}, "b76b2dd823975f79"),
    # Options that these configurations declare and no layer uses.
    ("qwen2", {"layer_types": None, "max_window_layers": 9}, "7f38992b553c0721"),
    ("qwen3_moe", {"mlp_only_layers": []}, "1def07519643aeac"),
    ("deepseek_v3", {"first_k_dense_replace": 5}, "9acaf43e39743ab8"),
    ("deepseek_v2", {"first_k_dense_replace": 0}, "936d21ce0fc262cb"),
]
FAMILIES = sorted({family for family, _, _ in IDENTITIES})
# By whether KV is int8, and whether inputs are float32.
NUMERICS = {
    (False, False): "5956f6bdc681485e",
    (False, True): "dcc6acadb32d5ed5",
    (True, False): "fd8254c7bbdda236",
    (True, True): "1e7e9be97dd18fed",
}


def spec_of(family, **options):
    recipe = json.loads((RELEASES[0] / "models" / f"{family}.json").read_text())
    return read_spec(recipe["config"] | options)


@pytest.mark.parametrize(("family", "options", "expected"), IDENTITIES, ids=str)
def test_spec_has_its_released_identity(family, options, expected):
    identity = repr(spec_identity(spec_of(family, **options)))
    assert hashlib.sha256(identity.encode()).hexdigest()[:16] == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_model_has_its_released_numerics(family):
    spec = spec_of(family)
    for int8 in (False,) if family.startswith("deepseek") else (False, True):
        ops = native_ops(int8=int8, float32_inputs=spec.float32_inputs)
        found = model_numerics(numerics_digest(ops), ops, spec)
        assert found == NUMERICS[int8, spec.float32_inputs]


def near_misses(value):
    """Copies that differ in one value, at any depth. Of the layers, only the first or last does."""
    if is_dataclass(value):
        for field in (field for field in fields(value) if field.name != "declared"):
            for other in near_misses(getattr(value, field.name)):
                yield replace(value, **{field.name: other})
    elif value == ():
        yield ("x",)
    elif isinstance(value, tuple):
        yield from ((other, *value[1:]) for other in near_misses(value[0]))
        yield from ((*value[:-1], other) for other in near_misses(value[-1]))
    elif isinstance(value, bool):
        yield not value
    elif value is not None:
        yield value + ("x" if isinstance(value, str) else 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_change_to_any_layer_changes_the_identity(family):
    specs = [spec := spec_of(family), *near_misses(spec)]
    assert len({repr(spec_identity(own)) for own in specs}) == len(specs) > 50


def test_new_kinds_of_layer_have_identities_of_their_own():
    kinds = [make_dataclass(name, ["width"], frozen=True) for name in ("Convolution", "Recurrence")]
    specs = [with_layers(spec_of("llama"), mixer=kind(width)) for kind in kinds for width in (3, 4)]
    assert len({repr(spec_identity(spec)) for spec in specs}) == 4
