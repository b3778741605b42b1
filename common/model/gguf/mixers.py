"""Finds the tensors of each kind of mixer."""

from collections.abc import Callable
from typing import Any

from common.machine.errors import StartupError
from common.model.gguf.config import Architecture
from common.model.gguf.finder import Finder
from common.model.gguf.header import StoredTensor
from common.model.gguf.views import Runs, View, cut, flat, undealt, unpaired
from common.model.spec import (
    AttentionSpec,
    GatedDeltaSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    RecurrentSpec,
    ShortConvolutionSpec,
)


def _apart_or_joined(
    find: Finder, joined: str, widths: dict[str, int], kind: str = "weight"
) -> list[StoredTensor]:
    """Matrices, or biases, that a file may store under their own names or as one tensor."""
    inputs = (find.hidden,) if kind == "weight" else ()
    if not find.peek(f"{joined}.{kind}"):
        return [find.pop(f"{name}.{kind}", width, *inputs) for name, width in widths.items()]
    return cut(find.pop(f"{joined}.{kind}", sum(widths.values()), *inputs), list(widths.values()))


def _projections(find: Finder, spec: AttentionSpec, *, paired: bool) -> None:
    queries, keys = spec.heads * spec.head_dim * (1 + spec.gated), spec.kv_heads * spec.head_dim
    if fused := find.names.fused_qkv:
        find.take("attn_qkv", fused, queries + 2 * keys, find.hidden, bias=spec.qkv_bias)
        return
    widths = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
    letters = "q" if spec.kv_of is not None else "qk" if spec.keys_as_values else "qkv"
    if not find.peek("attn_qkv.weight"):
        widths = {name: width for name, width in widths.items() if name[-1] in letters}
    for kind in ("weight", "bias") if spec.qkv_bias else ("weight",):
        parts = _apart_or_joined(find, "attn_qkv", widths, kind)
        for letter, part in zip(letters, parts, strict=False):
            rows = unpaired(part.shape[0], spec.head_dim) if paired and letter != "v" else ()
            find.add(f"{find.names.attention}.{letter}_proj.{kind}", View(part, rows))


def attention(
    find: Finder, spec: AttentionSpec, out: str = "attn_output", *, paired: bool = False
) -> None:
    names, width = find.names, spec.head_dim
    if not width or spec.heads % spec.kv_heads or (spec.rope and spec.rope_dim % 2):
        raise StartupError(f"its {spec.heads} heads do not suit its width or its KV heads")
    find.take(out, names.attention_out, find.hidden, spec.heads * width, bias=spec.out_bias)
    _projections(find, spec, paired=paired)
    counts = {"q": spec.heads, "k": spec.kv_heads}
    if spec.kv_of is not None:  # Gemma 4's files may have these, though the layer makes no KV
        find.skip("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
        del counts["k"]
    for letter, heads in counts.items() if spec.qk_norm else ():
        name = f"{names.attention}.{letter}_{names.head_norm}"
        find.take(f"attn_{letter}_norm", name, width * (heads if spec.qk_norm_across_heads else 1))
    if spec.sinks:
        find.add(f"{names.attention}.sinks", find.pop("attn_sinks.weight", spec.heads))


def _attention(find: Finder, spec: AttentionSpec, architecture: Architecture) -> None:
    attention(find, spec, paired=architecture.paired)


def _latent_attention(find: Finder, spec: LatentAttentionSpec, _: Architecture) -> None:
    own, hidden, heads, rank = find.names.attention, find.hidden, spec.heads, spec.rank
    key, value = spec.key_dim, spec.value_dim
    queries = heads * (key + spec.rope_dim)
    if small := spec.query_rank:
        find.take("attn_q_a", f"{own}.q_a_proj", small, hidden)
        find.take("attn_q_a_norm", f"{own}.q_a_layernorm", small)
        find.take("attn_q_b", f"{own}.q_b_proj", queries, small)
    else:
        find.take("attn_q", f"{own}.q_proj", queries, hidden)
    find.take("attn_kv_a_mqa", f"{own}.kv_a_proj_with_mqa", spec.head_dim, hidden)
    find.take("attn_kv_a_norm", f"{own}.kv_a_layernorm", rank)
    find.take("attn_output", find.names.attention_out, hidden, heads * value)
    if not find.names.absorbed:
        find.take("attn_kv_b", f"{own}.kv_b_proj", heads * (key + value), rank)
        return
    for letter, shape in (("k", (rank, key)), ("v", (value, rank))):
        stack = find.pop(f"attn_{letter}_b.weight", heads, *shape)
        find.add(f"{own}.{letter}_b_proj.weight", flat(stack))
    find.skip("attn_kv_b.weight")  # some files have both forms


def _convolution(
    find: Finder, spec: RecurrentSpec, stored: str, name: str, *, bias: bool, rows: Runs = ()
) -> None:
    channels, name = spec.channels, f"{find.names.recurrent}.{name}"
    taps = find.pop_floats(
        f"{stored}.weight", channels, spec.taps, seen_as=(channels, 1, spec.taps)
    )
    find.add(f"{name}.weight", View(taps, rows))
    if bias:
        find.add(f"{name}.bias", find.pop(f"{stored}.bias", channels))


def _delta_gates(find: Finder, spec: GatedDeltaSpec, heads: Runs) -> list[View]:
    """The matrices that make each head's strength, and its step."""
    if not find.peek("ssm_ba.weight"):
        widths = {"ssm_beta": spec.heads, "ssm_alpha": spec.heads}
        return [View(part, heads) for part in _apart_or_joined(find, "ssm_beta_alpha", widths)]
    # Qwen3-Next has each key head's strengths, and then its steps.
    both, run = find.pop("ssm_ba.weight", 2 * spec.heads, find.hidden), spec.heads // spec.key_heads
    starts = (range(first, 2 * spec.heads, 2 * run) for first in (0, run))
    return [View(both, tuple(range(at, at + run) for at in own)) for own in starts]


def _gated_delta(find: Finder, spec: GatedDeltaSpec, architecture: Architecture) -> None:
    own, hidden, keys = find.names.recurrent, find.hidden, spec.channels - spec.width
    heads: Runs = ()
    values: Runs = ()
    channels: Runs = ()
    if architecture.dealt and spec.key_heads not in (1, spec.heads):
        heads, values = (undealt(spec.heads, spec.key_heads, each) for each in (1, spec.value_dim))
        channels = (range(keys), *undealt(spec.heads, spec.key_heads, spec.value_dim, keys))
    if find.names.by_key_head:
        find.take("ssm_in", f"{own}.in_proj_qkvz", spec.channels + spec.width, hidden)
        find.take("ssm_ba", f"{own}.in_proj_ba", 2 * spec.heads, hidden)
    else:
        widths = {"attn_qkv": spec.channels, "attn_gate": spec.width}
        mixed, gate = _apart_or_joined(find, "attn_qkv_gate", widths)
        views = (View(mixed, channels), View(gate, values), *_delta_gates(find, spec, heads))
        for name, view in zip(("qkv", "z", "b", "a"), views, strict=True):
            find.add(f"{own}.in_proj_{name}.weight", view)
    _convolution(find, spec, "ssm_conv1d", "conv1d", bias=False, rows=channels)
    find.add(f"{own}.A_log", View(find.pop("ssm_a", spec.heads), heads, is_rate=True))
    find.add(f"{own}.dt_bias", View(find.pop("ssm_dt.bias", spec.heads), heads))
    find.take("ssm_norm", f"{own}.norm", spec.value_dim)
    out = find.pop("ssm_out.weight", hidden, spec.width)
    find.add(f"{own}.out_proj.weight", View(out, columns=values))


def _mamba2(find: Finder, spec: Mamba2Spec, _: Architecture) -> None:
    own, heads, width, groups = find.names.recurrent, spec.heads, spec.width, spec.key_heads
    outputs = width + spec.channels + heads
    find.take("ssm_in", f"{own}.in_proj", outputs, find.hidden, bias=spec.bias)
    _convolution(find, spec, "ssm_conv1d", "conv1d", bias=spec.convolution_bias)
    rates, skips = (find.pop_floats(f"ssm_{at}", heads, 1, seen_as=(heads,)) for at in "ad")
    find.add(f"{own}.A_log", View(rates, is_rate=True))
    find.add(f"{own}.D", skips)
    find.add(f"{own}.dt_bias", find.pop("ssm_dt.bias", heads))
    gains = find.pop_floats("ssm_norm.weight", groups, width // groups, seen_as=(width,))
    find.add(f"{own}.norm.weight", gains)
    find.take("ssm_out", f"{own}.out_proj", find.hidden, width, bias=spec.bias)


def _short_convolution(find: Finder, spec: ShortConvolutionSpec, _: Architecture) -> None:
    own, width = find.names.recurrent, spec.channels
    find.take("shortconv.in_proj", f"{own}.in_proj", 3 * width, find.hidden, bias=spec.bias)
    _convolution(find, spec, "shortconv.conv", "conv", bias=spec.bias)
    find.take("shortconv.out_proj", f"{own}.out_proj", find.hidden, width, bias=spec.bias)


MIXERS: dict[type, Callable[[Finder, Any, Architecture], None]] = {
    AttentionSpec: _attention,
    LatentAttentionSpec: _latent_attention,
    GatedDeltaSpec: _gated_delta,
    Mamba2Spec: _mamba2,
    ShortConvolutionSpec: _short_convolution,
}
