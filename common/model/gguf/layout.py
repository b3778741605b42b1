"""Finds each tensor that a spec needs among a GGUF file's, and checks its shape.

This needs only headers, so a file that cannot be served is refused before it is downloaded.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from common.machine.errors import StartupError
from common.model.gguf.header import Header, StoredTensor
from common.model.gguf.rope import DIVISORS
from common.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    Vision,
)
from common.model.weight_names import LLAMA_NAMES

# The converter reorders these architectures' queries and keys, so that rope pairs neighbours.
_PAIRED = ("llama", "granite", "granitemoe")
_PROJECTIONS = ("gate", "up", "down")


class View(NamedTuple):
    """A stored tensor, or one of the matrices that it holds."""

    tensor: StoredTensor
    paired_head: int = 0  # if not 0, each head of this many rows has its two halves interleaved


def with_gguf_names(spec: ModelSpec, header: Header) -> ModelSpec:
    """Whatever a family's own checkpoints do, a GGUF file's matrices are [outputs][inputs]."""
    names = replace(
        spec.names,
        inputs_first=False,
        qkv_by_head=False,
        expert=LLAMA_NAMES.expert,
        absorbed="blk.0.attn_k_b.weight" in header.tensors,
    )
    return replace(spec, names=names)


class _Finder:
    """Collects views under the spec's names. In any name, `{0}` stands for the current layer."""

    def __init__(self, spec: ModelSpec, header: Header) -> None:
        self.views: dict[str, View] = {}
        self._left, self._layer = dict(header.tensors), 0
        self._spec, self._names, self._hidden = spec, spec.names, spec.hidden_size
        self._is_paired = header.metadata.get("general.architecture") in _PAIRED

    def _peek(self, stored: str) -> StoredTensor | None:
        return self._left.get(f"{stored}.weight".format(self._layer))

    def _pop(self, stored: str, *shape: int) -> StoredTensor:
        stored = stored.format(self._layer)
        if (tensor := self._left.pop(stored, None)) is None:
            raise StartupError(f"it lacks the tensor {stored}")
        if tensor.shape != shape:
            raise StartupError(
                f"{stored} has shape {tensor.shape}, but the metadata implies {shape}"
            )
        if len(shape) not in (2, 3) and tensor.type_name not in ("F32", "F16", "BF16"):
            raise StartupError(f"{stored} is {tensor.type_name}; only matrices may be quantised")
        return tensor

    def _add(self, name: str, tensor: StoredTensor, paired_head: int = 0) -> None:
        self.views[name.format(self._layer)] = View(tensor, paired_head)

    def _take(self, stored: str, name: str, *shape: int, bias: bool = False) -> None:
        self._add(f"{name}.weight", self._pop(f"{stored}.weight", *shape))
        if bias:
            self._add(f"{name}.bias", self._pop(f"{stored}.bias", shape[0]))

    def _norm(self, stored: str, name: str, norm: NormSpec) -> None:
        self._take(stored, name, self._hidden, bias=norm.centred)

    def _attention(self, spec: AttentionSpec, block: str, out: str) -> None:
        names, hidden = self._names, self._hidden
        widths = [heads * spec.head_dim for heads in (spec.heads, spec.kv_heads, spec.kv_heads)]
        if not spec.head_dim or spec.heads % spec.kv_heads or (spec.rope and spec.rope_dim % 2):
            raise StartupError(f"its {spec.heads} heads do not suit its width or its KV heads")
        self._take(f"{block}.{out}", names.attention_out, hidden, widths[0], bias=spec.out_bias)
        for key in ("q_norm", "k_norm") if spec.qk_norm else ():
            self._take(f"{block}.attn_{key}", f"{names.attention}.{key}", spec.head_dim)
        if names.fused_qkv:
            self._take(
                f"{block}.attn_qkv", names.fused_qkv, sum(widths), hidden, bias=spec.qkv_bias
            )
            return
        is_fused = self._peek(f"{block}.attn_qkv") is not None
        for kind, inputs in {
            "weight": (hidden,),
            **({"bias": ()} if spec.qkv_bias else {}),
        }.items():
            if is_fused:
                parts = _cut(self._pop(f"{block}.attn_qkv.{kind}", sum(widths), *inputs), widths)
            else:
                pairs = zip("qkv", widths, strict=True)
                parts = [self._pop(f"{block}.attn_{own}.{kind}", n, *inputs) for own, n in pairs]
            for letter, part in zip("qkv", parts, strict=True):
                paired_head = spec.head_dim if self._is_paired and letter != "v" else 0
                self._add(f"{names.attention}.{letter}_proj.{kind}", part, paired_head)

    def _latent_attention(self, spec: LatentAttentionSpec) -> None:
        own, hidden, heads, rank = self._names.attention, self._hidden, spec.heads, spec.rank
        key, value = spec.key_dim, spec.value_dim
        queries = heads * (key + spec.rope_dim)
        if small := spec.query_rank:
            self._take("blk.{0}.attn_q_a", f"{own}.q_a_proj", small, hidden)
            self._take("blk.{0}.attn_q_a_norm", f"{own}.q_a_layernorm", small)
            self._take("blk.{0}.attn_q_b", f"{own}.q_b_proj", queries, small)
        else:
            self._take("blk.{0}.attn_q", f"{own}.q_proj", queries, hidden)
        self._take("blk.{0}.attn_kv_a_mqa", f"{own}.kv_a_proj_with_mqa", spec.head_dim, hidden)
        self._take("blk.{0}.attn_kv_a_norm", f"{own}.kv_a_layernorm", rank)
        self._take("blk.{0}.attn_output", self._names.attention_out, hidden, heads * value)
        if not self._names.absorbed:
            self._take("blk.{0}.attn_kv_b", f"{own}.kv_b_proj", heads * (key + value), rank)
            return
        for letter, shape in (("k", (rank, key)), ("v", (value, rank))):
            stack = self._pop(f"blk.{{0}}.attn_{letter}_b.weight", heads, *shape)
            self._add(f"{own}.{letter}_b_proj.weight", _flat(stack))
        self._left.pop(f"blk.{self._layer}.attn_kv_b.weight", None)  # some files have both forms

    def _mlp(self, spec: MlpSpec, stored: Sequence[str], names: Sequence[str]) -> None:
        """`stored` and `names` each list the gate, up and down matrices."""
        is_gated = spec.activation == "swiglu"
        if is_gated:
            self._take(stored[0], names[0], spec.size, self._hidden)
        self._take(stored[1], names[1], spec.size, self._hidden, bias=not is_gated)
        self._take(stored[2], names[2], self._hidden, spec.size, bias=not is_gated)

    def _experts(self, spec: ExpertsSpec) -> None:
        names, hidden, count, size = self._names, self._hidden, spec.count, spec.size
        self._take("blk.{0}.ffn_gate_inp", names.router, count, hidden)
        if spec.routing.sigmoid:
            bias = self._pop("blk.{0}.exp_probs_b.bias", count)
            self._add(f"{names.router}.e_score_correction_bias", bias)

        def matrices(kind: str, rows: int, inputs: int, each: int = 1) -> list[StoredTensor]:
            stack = self._pop(f"blk.{{0}}.ffn_{kind}_exps.weight", count, each * rows, inputs)
            return _cut(_flat(stack), [rows] * (each * count))

        if self._peek("blk.{0}.ffn_gate_up_exps"):
            both = matrices("gate_up", size, hidden, each=2)
            gates, ups = both[::2], both[1::2]
        else:
            gates, ups = matrices("gate", size, hidden), matrices("up", size, hidden)
        downs = matrices("down", hidden, size)
        for name, parts in zip(names.expert, (gates, ups, downs), strict=True):
            for number, part in enumerate(parts):
                self._add(f"{name.format(self._layer, number)}.weight", part)
        if spec.shared_size:
            self._mlp(
                MlpSpec(spec.shared_size),
                [f"blk.{{0}}.ffn_{kind}_shexp" for kind in _PROJECTIONS],
                [f"{names.shared_expert}.{kind}_proj" for kind in _PROJECTIONS],
            )

    def find_decoder(self, spare_layers: int) -> None:
        """`spare_layers` more blocks follow the model's own, and are not used."""
        spec, names = self._spec, self._names
        self._take("token_embd", names.embedding, spec.vocab_size, self._hidden)
        self._norm("output_norm", names.final_norm, spec.final_norm)
        if not spec.tied_embeddings:
            self._take("output", names.head, spec.vocab_size, self._hidden)
        if spec.learned_positions:
            self._take("position_embd", names.positions, spec.context, self._hidden)
        else:
            self._left.pop(DIVISORS, None)  # the spec has its values
        for self._layer, layer in enumerate(spec.layers):
            self._norm("blk.{0}.attn_norm", names.attention_norm, layer.norm)
            self._norm("blk.{0}.ffn_norm", names.mlp_norm, layer.norm)
            if isinstance(layer.mixer, AttentionSpec):
                self._attention(layer.mixer, "blk.{0}", "attn_output")
            elif isinstance(layer.mixer, LatentAttentionSpec):
                self._latent_attention(layer.mixer)
            if isinstance(layer.feed_forward, ExpertsSpec):
                self._experts(layer.feed_forward)
            elif isinstance(layer.feed_forward, MlpSpec):
                stored = [f"blk.{{0}}.ffn_{kind}" for kind in _PROJECTIONS]
                self._mlp(layer.feed_forward, stored, (names.gate, names.up, names.down))
        spare = tuple(f"blk.{len(spec.layers) + at}." for at in range(spare_layers))
        self._refuse_others(spare)

    def find_encoder(self, vision: Vision, text_width: int) -> None:
        spec, names, hidden, side = self._spec, self._names, self._hidden, vision.patch_size
        self._take("v.patch_embd", names.embedding, hidden, 3, side, side, bias=True)
        self._take("v.position_embd", names.positions, spec.context, hidden)
        self._norm("v.post_ln", names.final_norm, spec.final_norm)
        self._take("mm.model.fc", names.head, text_width, hidden * vision.shuffle**2)
        for self._layer, layer in enumerate(spec.layers):
            assert isinstance(layer.mixer, AttentionSpec)
            assert isinstance(layer.feed_forward, MlpSpec)
            self._norm("v.blk.{0}.ln1", names.attention_norm, layer.norm)
            self._norm("v.blk.{0}.ln2", names.mlp_norm, layer.norm)
            self._attention(layer.mixer, "v.blk.{0}", "attn_out")
            up, down = "v.blk.{0}.ffn_up", "v.blk.{0}.ffn_down"
            if (stored := self._peek(down)) and stored.shape[0] != hidden:
                up, down = down, up  # older converters exchanged the two names
            self._mlp(layer.feed_forward, ("", up, down), ("", names.up, names.down))
        self._refuse_others(())

    def _refuse_others(self, spare_prefixes: tuple[str, ...]) -> None:
        for name in self._left:
            if not name.startswith(spare_prefixes):
                raise StartupError(
                    f"it has the tensor {name!r:.100}, which kvrelay would leave out of the result"
                )


def _flat(stack: StoredTensor) -> StoredTensor:
    return stack._replace(shape=(math.prod(stack.shape[:-1]), stack.shape[-1]))


def _cut(tensor: StoredTensor, counts: Sequence[int]) -> list[StoredTensor]:
    """Divides the first axis into parts of these lengths."""
    parts, offset = [], tensor.offset
    for count in counts:
        parts.append(tensor._replace(shape=(count, *tensor.shape[1:]), offset=offset))
        offset += tensor.bytes_of(math.prod(parts[-1].shape))
    return parts


def decoder_views(spec: ModelSpec, header: Header) -> dict[str, View]:
    blocks = header.metadata[f"{header.metadata['general.architecture']}.block_count"]
    finder = _Finder(spec, header)
    finder.find_decoder(blocks - len(spec.layers))
    return finder.views


def encoder_views(vision: Vision, text_width: int, projector: Header) -> dict[str, View]:
    finder = _Finder(vision.encoder, projector)
    finder.find_encoder(vision, text_width)
    return finder.views
