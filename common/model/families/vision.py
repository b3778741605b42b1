"""The families that take images."""

import math
from dataclasses import replace

from common.model.families import gemma, hybrid
from common.model.families.llama import llama, text_of
from common.model.options import Config, require, rope_options, size
from common.model.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec, Rope, Vision
from common.model.weight_names import WeightNames

# The most tokens for an image of any size. A layer of the encoder runs between two steps, and its
# time grows with the square of this. A 1080p screenshot fits unscaled.
MOST_IMAGE_TOKENS = 2048

_SIGLIP = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}


def _siglip(config: Config, encoder: str, head: str) -> ModelSpec:
    require(config, "hidden_act", "gelu_pytorch_tanh")
    require(config, "num_channels", 3)
    heads, hidden = size(config, "num_attention_heads", 16), size(config, "hidden_size", 1152)
    attention = AttentionSpec(heads, heads, hidden // heads, None, qkv_bias=True, out_bias=True)
    mlp = MlpSpec(size(config, "intermediate_size", 3072), "gelu")
    norm = NormSpec(float(config.get("layer_norm_eps", 1e-6)), centred=True)
    layer = encoder + "encoder.layers.{0}."
    return ModelSpec(
        vocab_size=0,
        hidden_size=hidden,
        context=(size(config, "image_size", 224) // size(config, "patch_size", 32)) ** 2,
        layers=(LayerSpec(attention, mlp, norm),) * size(config, "num_hidden_layers", 12),
        final_norm=norm,
        learned_positions=True,
        names=WeightNames(
            embedding=encoder + "embeddings.patch_embedding",
            positions=encoder + "embeddings.position_embedding",
            attention_norm=layer + "layer_norm1",
            attention=layer + "self_attn",
            attention_out=layer + "self_attn.out_proj",
            mlp_norm=layer + "layer_norm2",
            up=layer + "mlp.fc1",
            down=layer + "mlp.fc2",
            final_norm=encoder + "post_layernorm",
            head=head,
        ),
    )


def idefics3(config: Config) -> ModelSpec:
    require(config["text_config"], "model_type", "llama")
    text, vision = llama(config["text_config"]), config["vision_config"]
    patch, shuffle = size(vision, "patch_size", 32), size(config, "scale_factor", 2)
    tile = size(vision, "image_size", 224, multiple=patch * shuffle)
    image_token = size(config, "image_token_id", 128_257)
    encoder = _siglip(vision, "model.vision_model.", "model.connector.modality_projection.proj")
    return replace(
        text,
        tied_embeddings=config.get("tie_word_embeddings", False),
        names=text.names.moved("model.", "model.text_model."),
        vision=Vision(encoder, tile, patch, shuffle, image_token),
    )


def _with_vision(text: ModelSpec, vision: Vision) -> ModelSpec:
    """A fine-tune that has cut the image token from its vocabulary is served as text."""
    return replace(text, vision=vision) if vision.image_token < text.vocab_size else text


def gemma3(config: Config) -> ModelSpec:
    text = text_of(gemma.gemma3, tied=True)(config)
    if not config.get("vision_config"):
        return text
    options = {**_SIGLIP, **config["vision_config"]}
    require(options, "model_type", "siglip_vision_model")
    if (side := math.isqrt(tokens := size(config, "mm_tokens_per_image", 256))) ** 2 != tokens:
        raise ValueError(f"mm_tokens_per_image is {tokens}, which is not a square")
    patch = size(options, "patch_size")
    tile = size(options, "image_size", 224, multiple=patch * side)
    vision = Vision(
        _siglip(options, "model.vision_tower.", "model.multi_modal_projector"),
        tile_size=tile,
        patch_size=patch,
        shuffle=tile // patch // side,
        image_token=size(config, "image_token_index", config.get("image_token_id") or 262_144),
        processor="gemma3",
        merger="pooling",
        bidirectional=True,
    )
    return _with_vision(text, vision)


def _qwen_encoder(config: Config, patches: int) -> ModelSpec:
    require(config, "hidden_act", "gelu_pytorch_tanh")
    require(config, "in_channels", 3)
    require(rope_options(config), "rope_type", "axial", "default")
    heads = size(config, "num_heads", 16)
    hidden = size(config, "hidden_size", 1152, multiple=4 * heads)
    rope = Rope(float(rope_options(config).get("rope_theta") or 10_000))
    attention = AttentionSpec(heads, heads, hidden // heads, rope, qkv_bias=True, out_bias=True)
    mlp = MlpSpec(size(config, "intermediate_size", 4304), "gelu")
    norm, layer = NormSpec(1e-6, centred=True), "model.visual.blocks.{0}."
    return ModelSpec(
        vocab_size=0,
        hidden_size=hidden,
        context=patches,
        layers=(LayerSpec(attention, mlp, norm),) * size(config, "depth", 27),
        final_norm=norm,
        learned_positions=True,
        names=WeightNames(
            embedding="model.visual.patch_embed.proj",
            positions="model.visual.pos_embed",
            attention_norm=layer + "norm1",
            attention=layer + "attn",
            fused_qkv=layer + "attn.qkv",
            attention_out=layer + "attn.proj",
            mlp_norm=layer + "norm2",
            up=layer + "mlp.linear_fc1",
            down=layer + "mlp.linear_fc2",
            final_norm="model.visual.merger.norm",
            head="model.visual.merger",
        ),
    )


def _with_qwen_vision(text: ModelSpec, config: Config) -> ModelSpec:
    if not (options := config.get("vision_config")):
        return text
    require(options, "deepstack_visual_indexes", [], None)
    shuffle = size(options, "spatial_merge_size", 2)
    sections = rope_options(config["text_config"]).get("mrope_section") or (11, 11, 10)
    if len(sections) != 3:
        raise ValueError("mrope_section must have three numbers")
    vision = Vision(
        _qwen_encoder(options, MOST_IMAGE_TOKENS * shuffle**2),
        tile_size=0,
        patch_size=size(options, "patch_size", 16),
        shuffle=shuffle,
        image_token=size(config, "image_token_id", 248_056),
        processor="qwen2_vl",
        merger="mlp",
        frames=size(options, "temporal_patch_size", 2),
        learned_side=math.isqrt(size(options, "num_position_embeddings", 2304)),
        rope_sections=tuple(map(int, sections)),
    )
    return _with_vision(text, vision)


def qwen3_5(config: Config) -> ModelSpec:
    return _with_qwen_vision(text_of(hybrid.qwen3_5, tied=False)(config), config)


def qwen3_5_moe(config: Config) -> ModelSpec:
    return _with_qwen_vision(text_of(hybrid.qwen3_5_moe, tied=False)(config), config)
