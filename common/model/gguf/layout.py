"""Finds each tensor that a spec needs among a GGUF file's, and checks its shape.

This needs only headers, so a file that cannot be served is refused before it is downloaded.
"""

from dataclasses import replace

from common.model.edits import with_norms
from common.model.gguf.architectures.shared import has
from common.model.gguf.config import Architecture, architecture_of
from common.model.gguf.feed_forwards import FEED_FORWARDS, mlp
from common.model.gguf.finder import Finder
from common.model.gguf.header import Header
from common.model.gguf.mixers import MIXERS, attention
from common.model.gguf.rope import rope_tensors
from common.model.gguf.views import View
from common.model.spec import GATED, AttentionSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec, Vision
from common.model.weight_names import LAYER_EMBEDDING, LLAMA_NAMES


def as_stored(spec: ModelSpec, header: Header) -> ModelSpec:
    """The spec that reads tensors as the converter leaves them, whatever the family's own do."""
    is_gated = all(experts.activation in GATED for experts in spec.experts)
    names = replace(
        spec.names,
        inputs_first=False,
        qkv_by_head=False,
        expert=LLAMA_NAMES.expert if is_gated else LLAMA_NAMES.expert[1:],
        interleaved_experts=False,
        shared_mlp=(),
        absorbed="blk.0.attn_k_b.weight" in header.tensors,
        by_key_head=spec.names.by_key_head and has(header, "ssm_in.weight"),
    )
    if names.gate == names.up and has(header, "ffn_gate.weight"):
        names = replace(names, gate=LLAMA_NAMES.gate, up=LLAMA_NAMES.up)
    if spec.final_norm.plus_one:  # the converter has added it
        spec = with_norms(spec, replace(spec.final_norm, plus_one=False))
    return replace(spec, names=names)


def _norm(find: Finder, stored: str, name: str, norm: NormSpec) -> None:
    find.take(stored, name, find.hidden, bias=norm.centred)


def _ends(find: Finder, spec: ModelSpec) -> None:
    """What comes before and after the layers."""
    names, hidden = spec.names, spec.hidden_size
    find.take("token_embd", names.embedding, spec.vocab_size, hidden)
    # LFM2's checkpoints call the last norm after the embedding, and its files do too.
    is_misnamed = names.final_norm.endswith("embedding_norm") and find.peek(
        "token_embd_norm.weight"
    )
    _norm(
        find, "token_embd_norm" if is_misnamed else "output_norm", names.final_norm, spec.final_norm
    )
    if not spec.tied_embeddings:
        find.take("output", names.head, spec.vocab_size, hidden)
    if spec.learned_positions:
        find.take("position_embd", names.positions, spec.context, hidden)
    for mixer in spec.attentions:
        find.skip(*(rope_tensors(mixer.rope) if mixer.rope else ()))
    if size := spec.layer_input_size:
        width = len(spec.layers) * size
        find.take("per_layer_token_embd", LAYER_EMBEDDING, spec.vocab_size, width)
        find.take("per_layer_model_proj", "model.per_layer_model_projection", width, hidden)
        find.take("per_layer_proj_norm", "model.per_layer_projection_norm", size)


def _layer(find: Finder, layer: LayerSpec, architecture: Architecture) -> None:
    names = find.names

    def norms(before: tuple[str, str], after: tuple[str, str]) -> None:
        for stored, name in [before] * layer.norm_before + [after] * layer.norm_after:
            _norm(find, stored, name, layer.norm)

    if layer.mixer:
        norms(
            ("attn_norm", names.attention_norm), ("post_attention_norm", names.attention_after_norm)
        )
        MIXERS[type(layer.mixer)](find, layer.mixer, architecture)
    if layer.feed_forward:
        norms((architecture.mlp_norm, names.mlp_norm), ("post_ffw_norm", names.mlp_after_norm))
        FEED_FORWARDS[type(layer.feed_forward)](find, layer.feed_forward)
    if layer.scaled:
        find.add(f"{names.layer}.layer_scalar", find.pop("layer_output_scale.weight", 1))


def _layer_input(find: Finder, size: int) -> None:
    own, hidden = find.names.layer, find.hidden
    find.take("inp_gate", f"{own}.per_layer_input_gate", size, hidden)
    find.take("proj", f"{own}.per_layer_projection", hidden, size)
    find.take("post_norm", f"{own}.post_per_layer_input_norm", hidden)


def decoder_views(spec: ModelSpec, header: Header) -> dict[str, View]:
    find, architecture = Finder(spec, header), architecture_of(header)
    _ends(find, spec)
    for number, layer in enumerate(spec.layers):
        find.enter(number)
        _layer(find, layer, architecture)
        if spec.layer_input_size:
            _layer_input(find, spec.layer_input_size)
    # Any further blocks are for predicting further tokens, and are not used.
    blocks = header.metadata[f"{header.metadata['general.architecture']}.block_count"]
    find.refuse_others(tuple(f"blk.{at}." for at in range(len(spec.layers), blocks)))
    return find.views


def encoder_views(vision: Vision, text_width: int, projector: Header) -> dict[str, View]:
    spec, side = vision.encoder, vision.patch_size
    find, names, hidden = Finder(spec, projector), spec.names, spec.hidden_size
    find.take("v.patch_embd", names.embedding, hidden, 3, side, side, bias=True)
    find.take("v.position_embd", names.positions, spec.context, hidden)
    _norm(find, "v.post_ln", names.final_norm, spec.final_norm)
    find.take("mm.model.fc", names.head, text_width, hidden * vision.shuffle**2)
    for number, layer in enumerate(spec.layers):
        assert isinstance(layer.mixer, AttentionSpec)
        assert isinstance(layer.feed_forward, MlpSpec)
        find.enter(number, "v.blk")
        _norm(find, "ln1", names.attention_norm, layer.norm)
        _norm(find, "ln2", names.mlp_norm, layer.norm)
        attention(find, layer.mixer, "attn_out")
        up, down = "ffn_up", "ffn_down"
        if (stored := find.peek(f"{down}.weight")) and stored.shape[0] != hidden:
            up, down = down, up  # older converters exchanged the two names
        mlp(find, layer.feed_forward, ("", up, down))
    find.refuse_others()
    return find.views
