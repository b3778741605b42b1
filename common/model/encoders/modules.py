"""The settings that sentence-transformers saves beside a model: pooling, prompts and limits."""

import json
import re
from dataclasses import replace
from typing import Literal, get_args

from common.machine.errors import StartupError
from common.model.encoders.families import read_backbone, read_classifier
from common.model.encoders.spec import Backbone, Dense, EncoderSpec, Pooling, TextSettings
from common.model.files import ModelFiles
from common.model.options import Config, require, size

# Older releases have a flag for each kind of pooling. Several are joined in this order.
_POOLING_FLAGS: dict[str, Pooling] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Literal["", "tanh", "relu"]] = {
    "Identity": "",
    "Tanh": "tanh",
    "ReLU": "relu",
}


def listed_modules(files: ModelFiles) -> list[tuple[str, str]]:
    """Each module's class and folder, in order. A plain transformers model lists none."""
    listed = json.loads(files.read("modules.json") or "[]")
    modules = [(own["type"].rpartition(".")[2], own["path"]) for own in listed]
    if not all(re.fullmatch(r"\w*", folder) for _, folder in modules):
        raise StartupError("modules.json names a folder that is not one of the model's own")
    if modules and modules[0] != ("Transformer", ""):
        raise StartupError("its first module is not a Transformer in the model's own folder")
    return modules


def read_embedder(files: ModelFiles) -> tuple[EncoderSpec, TextSettings]:
    config = files.json("config.json")
    backbone, modules = read_backbone(config), listed_modules(files)[1:]
    if any("SequenceClassification" in own for own in config.get("architectures") or ()):
        raise StartupError("it is a classifier; a cross-encoder is served by --rerank-model")
    spec, text = EncoderSpec(backbone, _max_tokens(files, backbone), ("mean",)), _text(files)
    order = " ".join(kind for kind, _ in modules)
    if not re.fullmatch("(Pooling( Dense)*( Normalize)?)?", order):
        raise StartupError(
            f"its modules are {order.replace(' ', ', ')}; kvrelay serves Pooling, then any Dense "
            "layers, then Normalize or not"
        )
    for kind, folder in modules:
        options = files.json(f"{folder}/config.json", required=kind != "Normalize")
        if kind == "Pooling":
            spec = replace(spec, pooling=_pooling(options))
            text = replace(text, pools_prompt=bool(options.get("include_prompt", True)))
        elif kind == "Dense":
            spec = replace(spec, head=(*spec.head, _dense(options, folder, spec.dimensions)))
        else:
            spec = replace(spec, normalize=True)
    return spec, text


def read_reranker(files: ModelFiles) -> tuple[EncoderSpec, TextSettings]:
    config = files.json("config.json")
    backbone = read_backbone(config)
    head = read_classifier(config, backbone.model.hidden_size)
    if more := listed_modules(files)[1:]:
        raise StartupError(f"kvrelay serves no {more[0][0]} module after a cross-encoder")
    activation = (
        _saved(files).get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    ).rpartition(".")[2]
    require({"activation_fn": activation}, "activation_fn", "Sigmoid", "Identity")
    spec = EncoderSpec(backbone, _max_tokens(files, backbone), ("cls",), head)
    return spec, replace(_text(files), sigmoid=activation == "Sigmoid")


def _saved(files: ModelFiles) -> Config:
    return files.json("config_sentence_transformers.json", required=False)


def _max_tokens(files: ModelFiles, backbone: Backbone) -> int:
    limit = (
        files.json("sentence_bert_config.json", required=False).get("max_seq_length")
        or files.json("tokenizer_config.json", required=False).get("model_max_length")
        or backbone.max_tokens
    )
    return int(min(limit, backbone.max_tokens))


def _text(files: ModelFiles) -> TextSettings:
    prompts = {name: text or "" for name, text in (_saved(files).get("prompts") or {}).items()}
    default = _saved(files).get("default_prompt_name")
    lowercase = files.json("sentence_bert_config.json", required=False).get("do_lower_case")
    return TextSettings(
        tuple(prompts.items()), prompts[default] if default else "", lowercase=bool(lowercase)
    )


def _pooling(options: Config) -> tuple[Pooling, ...]:
    flagged = [kind for flag, kind in _POOLING_FLAGS.items() if options.get(f"pooling_mode_{flag}")]
    named = options.get("pooling_mode") or flagged or "mean"
    kinds = (named,) if isinstance(named, str) else tuple(named)
    for kind in kinds:
        require({"pooling_mode": kind}, "pooling_mode", *get_args(Pooling))
    return kinds  # type: ignore[return-value]


def _dense(options: Config, folder: str, inputs: int) -> Dense:
    require(options, "use_residual", False)
    require(options, "in_features", inputs)
    activation = options.get("activation_function", "Tanh").rpartition(".")[2]
    require({"activation_function": activation}, "activation_function", *_ACTIVATIONS)
    outputs, bias = size(options, "out_features"), bool(options.get("bias", True))
    return Dense("linear", inputs, outputs, _ACTIVATIONS[activation], bias, folder)
