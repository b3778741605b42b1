"""Which rows of a checkpoint's tensors make attention's queries, keys, values and gate."""

from dataclasses import replace
from itertools import accumulate, pairwise

from common.engine.layers.site import Site
from common.model.spec import AttentionSpec
from common.model.tensors import Part


def qkv_parts(spec: AttentionSpec, site: Site) -> tuple[Part, ...]:
    """Those of the queries, the keys and the values. A layer that shares KV has only the first."""
    queries, keys, values = (_fused if site.names.fused_qkv else _separate)(spec, site)
    if spec.kv_of is not None:
        return (queries,)
    return queries, _without_idle_bias(spec, keys), values


def gate_part(spec: AttentionSpec, site: Site) -> Part:
    return _half_of_each_head(spec, site, spec.head_dim)


def _half_of_each_head(spec: AttentionSpec, site: Site, first: int) -> Part:
    """A gated layer's q_proj has each head's query, and then its gate."""
    outputs, name = 2 * spec.heads * spec.head_dim, f"{site.names.attention}.q_proj"
    rows = (range(at, at + spec.head_dim) for at in range(first, outputs, 2 * spec.head_dim))
    whole = site.part(name, outputs, site.model.hidden_size, bias=spec.qkv_bias)
    return replace(whole, rows=tuple(rows))


def _widths(spec: AttentionSpec) -> list[int]:
    return [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]


def _separate(spec: AttentionSpec, site: Site) -> list[Part]:
    prefix, hidden = site.names.attention, site.model.hidden_size
    query, key, value = site.names.qkv
    names = query, key, key if spec.keys_as_values else value
    queries, *others = (
        site.part(f"{prefix}.{name}", width, hidden, bias=spec.qkv_bias)
        for name, width in zip(names, _widths(spec), strict=True)
    )
    return [_half_of_each_head(spec, site, 0) if spec.gated else queries, *others]


def _fused(spec: AttentionSpec, site: Site) -> list[Part]:
    names, widths = site.names, _widths(spec)
    fused = site.part(names.fused_qkv, sum(widths), site.model.hidden_size, bias=spec.qkv_bias)
    if names.qkv_by_head:
        heads = [range(at, at + spec.head_dim) for at in range(0, sum(widths), spec.head_dim)]
        return [replace(fused, rows=tuple(heads[first::3])) for first in range(3)]
    ends = accumulate(widths, initial=0)
    return [replace(fused, outputs=range(*pair)) for pair in pairwise(ends)]


def _without_idle_bias(spec: AttentionSpec, keys: Part) -> Part:
    """Drops the keys' bias from the dimensions that a partial rope leaves alone.

    There it adds the same to all of a query's scores, so softmax ignores it. But in Pythia it is
    some 40 times the rest of the key, which would be lost when the key is stored as bfloat16.
    """
    if not spec.partial_rope or spec.qk_norm:
        return keys
    heads = keys.kept[0][:: spec.head_dim]
    idle = (range(first + spec.rope_dim, first + spec.head_dim) for first in heads)
    return replace(keys, unbiased=tuple(idle))
