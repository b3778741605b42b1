"""The families that take images."""

from dataclasses import replace

from common.model.families.llama import llama
from common.model.options import Config, require, size
from common.model.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec, Vision
from common.model.weight_names import WeightNames


def _siglip(config: Config) -> ModelSpec:
    require(config, "hidden_act", "gelu_pytorch_tanh")
    require(config, "num_channels", 3)
    heads, hidden = size(config, "num_attention_heads", 16), size(config, "hidden_size", 1152)
    attention = AttentionSpec(heads, heads, hidden // heads, None, qkv_bias=True, out_bias=True)
    mlp = MlpSpec(size(config, "intermediate_size", 3072), "gelu")
    norm = NormSpec(float(config.get("layer_norm_eps", 1e-6)), centred=True)
    encoder = "model.vision_model."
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
            head="model.connector.modality_projection.proj",
        ),
    )


def idefics3(config: Config) -> ModelSpec:
    require(config["text_config"], "model_type", "llama")
    text, vision = llama(config["text_config"]), config["vision_config"]
    patch, shuffle = size(vision, "patch_size", 32), size(config, "scale_factor", 2)
    tile = size(vision, "image_size", 224, multiple=patch * shuffle)
    image_token = size(config, "image_token_id", 128_257)
    return replace(
        text,
        tied_embeddings=config.get("tie_word_embeddings", False),
        names=text.names.moved("model.", "model.text_model."),
        vision=Vision(_siglip(vision), tile, patch, shuffle, image_token),
    )
