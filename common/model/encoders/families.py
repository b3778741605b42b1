"""The encoders' config.json. All the families here have BERT's layers, under several names."""

from dataclasses import replace

from common.machine.errors import StartupError
from common.model.encoders.spec import Backbone, Dense
from common.model.options import Config, require, size
from common.model.spec import Activation, AttentionSpec, LayerSpec, MlpSpec, ModelSpec, NormSpec
from common.model.weight_names import WeightNames

_LAYER = "encoder.layer.{0}"
_BERT_NAMES = WeightNames(
    embedding="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    final_norm="embeddings.LayerNorm",
    attention=f"{_LAYER}.attention.self",
    qkv=("query", "key", "value"),
    attention_out=f"{_LAYER}.attention.output.dense",
    attention_after_norm=f"{_LAYER}.attention.output.LayerNorm",
    up=f"{_LAYER}.intermediate.dense",
    down=f"{_LAYER}.output.dense",
    mlp_after_norm=f"{_LAYER}.output.LayerNorm",
)
_DISTILLED = "transformer.layer.{0}"
_DISTILBERT_NAMES = replace(
    _BERT_NAMES,
    attention=f"{_DISTILLED}.attention",
    qkv=("q_lin", "k_lin", "v_lin"),
    attention_out=f"{_DISTILLED}.attention.out_lin",
    attention_after_norm=f"{_DISTILLED}.sa_layer_norm",
    up=f"{_DISTILLED}.ffn.lin1",
    down=f"{_DISTILLED}.ffn.lin2",
    mlp_after_norm=f"{_DISTILLED}.output_layer_norm",
)
_DISTILBERT_OPTIONS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_layers": "num_hidden_layers",
    "activation": "hidden_act",
}
_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
FAMILIES = ("bert", "distilbert", *_ROBERTAS)
_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu_erf",
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
}
_LACKING = {
    "mpnet": "a bias on attention by relative position",
    "deberta-v2": "disentangled attention",
    "modernbert": "sliding windows that look both ways",
}


def read_backbone(config: Config) -> Backbone:
    if (family := config.get("model_type")) not in FAMILIES:
        why = f", since kvrelay lacks {_LACKING[family]}" if family in _LACKING else ""
        raise StartupError(
            f"the {family!r} architecture is not served as an encoder{why}; these are: "
            + ", ".join(FAMILIES)
        )
    if family == "distilbert":
        renamed = {_DISTILBERT_OPTIONS.get(name, name): value for name, value in config.items()}
        return Backbone(_model(renamed, _DISTILBERT_NAMES), 0, "")
    # RoBERTa numbers its positions from just after the id of its padding token.
    first = config.get("pad_token_id", 1) + 1 if family in _ROBERTAS else 0
    types = size(config, "type_vocab_size", 2)
    return Backbone(_model(config, _BERT_NAMES), types, "embeddings.token_type_embeddings", first)


def _model(config: Config, names: WeightNames) -> ModelSpec:
    require(config, "position_embedding_type", "absolute")
    require(config, "is_decoder", False)
    require(config, "hidden_act", *_ACTIVATIONS)
    heads = size(config, "num_attention_heads")
    hidden = size(config, "hidden_size", multiple=heads)
    norm = NormSpec(float(config.get("layer_norm_eps", 1e-12)), centred=True)
    layer = LayerSpec(
        AttentionSpec(heads, heads, hidden // heads, None, qkv_bias=True, out_bias=True),
        MlpSpec(size(config, "intermediate_size"), _ACTIVATIONS[config.get("hidden_act", "gelu")]),
        norm,
        norm_before=False,
        norm_after=True,
        post_norm=True,
    )
    return ModelSpec(
        *(size(config, "vocab_size"), hidden, size(config, "max_position_embeddings")),
        (layer,) * size(config, "num_hidden_layers"),
        norm,
        names=names,
        learned_positions=True,
    )


def read_classifier(config: Config, width: int) -> tuple[Dense, Dense]:
    """What makes a cross-encoder's score of its first token's row."""
    if not any("SequenceClassification" in own for own in config.get("architectures") or ()):
        raise StartupError("it is not a cross-encoder; its architecture has no classifier")
    if (labels := len(config.get("id2label") or ()) or config.get("num_labels", 2)) != 1:
        raise StartupError(f"it classifies into {labels} labels, and a rerank model has one score")
    if config["model_type"] == "distilbert":
        return Dense("pre_classifier", width, width, "relu"), Dense("classifier", width, 1)
    if config["model_type"] == "bert":
        return Dense("pooler.dense", width, width, "tanh"), Dense("classifier", width, 1)
    return Dense("classifier.dense", width, width, "tanh"), Dense("classifier.out_proj", width, 1)
