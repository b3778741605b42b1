"""Variations on a spec, for tests that care about one option and not where it is kept."""

from dataclasses import fields, is_dataclass, replace

from common.model.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec, Rope


def llama_spec(vocab, hidden, mlp_size, heads, kv_heads, head_dim, theta):
    """Of one layer."""
    attention, norm = AttentionSpec(heads, kv_heads, head_dim, Rope(theta)), NormSpec(1e-5)
    return ModelSpec(vocab, hidden, 2048, (LayerSpec(attention, MlpSpec(mlp_size), norm),), norm)


def changed(spec, **changes):
    """Sets every field of these names, at any depth of the spec. Each name must be found."""
    found = set()

    def change(part):
        if isinstance(part, tuple):
            return tuple(map(change, part))
        if not is_dataclass(part):
            return part
        own = {field.name: getattr(part, field.name) for field in fields(part)}
        found.update(own)
        return replace(
            part, **{k: changes[k] if k in changes else change(v) for k, v in own.items()}
        )

    result = change(spec)
    assert found >= changes.keys()
    return result
