"""Tiny random BERT-style encoders, saved as sentence-transformers saves them."""

import json
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

# Importing this makes MKL pick its kernels on one thread, which transformers needs too.
import common.engine.ops.reference  # noqa: F401

CLS, PAD, SEP = 0, 1, 2
WIDTH, MAX_TOKENS = 40, 300  # neither is whole vectors, and a text may pass an attention segment
_SYMBOLS = string.ascii_lowercase + string.digits + string.punctuation


def _tokenizer(family):
    """One token for each character."""
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *_SYMBOLS, *(f"##{own}" for own in _SYMBOLS)]
    backend = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(pieces)}))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pair = "[CLS] $A [SEP] $B:1 [SEP]:1" if family == "bert" else "[CLS] $A [SEP] [SEP] $B [SEP]"
    backend.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", pair, [("[CLS]", CLS), ("[SEP]", SEP)]
    )
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk")}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=MAX_TOKENS, model_input_names=inputs, **special
    )


def _save(kind, folder, family, seed, **overrides):
    tokenizer = _tokenizer(family)
    options = {
        "vocab_size": len(tokenizer),
        "hidden_size": WIDTH,
        "hidden_dim" if family == "distilbert" else "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": MAX_TOKENS + 2,
        "initializer_range": 0.2,
        "pad_token_id": PAD,
    }
    torch.manual_seed(seed)
    model = kind.from_config(AutoConfig.for_model(family, **options | overrides))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(0, 0.2)
            elif "norm" in name.lower():
                parameter.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_json(path: Path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def tiny_embedder(folder, family="bert", *, seed=0, pooling=None, dense=0, normalize=True, **saved):
    """`saved` goes into config_sentence_transformers.json, and `dense` is that layer's width."""
    _save(AutoModel, folder, family, seed)
    modules = {"": "Transformer", "1_Pooling": "Pooling"}
    pooling = pooling or {"pooling_mode_mean_tokens": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": WIDTH} | pooling)
    if dense:
        modules["2_Dense"] = "Dense"
        activation = {"activation_function": "torch.nn.modules.activation.Tanh"}
        sizes = {"in_features": WIDTH, "out_features": dense, "bias": True}
        write_json(folder / "2_Dense/config.json", sizes | activation)
        tensors = torch.nn.Linear(WIDTH, dense).state_dict(prefix="linear.")
        save_file(tensors, folder / "2_Dense/model.safetensors")
    if normalize:
        modules[f"{len(modules)}_Normalize"] = "Normalize"
    listed = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(modules.items())
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "config_sentence_transformers.json", saved)
    return folder


def tiny_reranker(folder, family="bert", *, seed=0, **overrides):
    options = {"num_labels": 1} | overrides
    return _save(AutoModelForSequenceClassification, folder, family, seed, **options)
