"""Tiny draft models and MTP heads, and an MTP head's arithmetic in transformers' own layers."""

import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.tiny_families import save_tiny, tiny_config

_QWEN_INPUTS = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc")
_DEEPSEEK_INPUTS = tuple(f"model.layers.3.{name}" for name in ("enorm", "hnorm", "eh_proj"))


def save_likeness(model, folder, noise=0.03):
    """A model that often agrees with the given one, but not always."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("cache"))
    torch.manual_seed(1)
    tensors = dict(sorted(load_file(model / "model.safetensors").items()))
    noisy = {name: own * (1 + noise * torch.randn_like(own)) for name, own in tensors.items()}
    save_file(noisy, folder / "model.safetensors", {"format": "pt"})
    return folder


def _with_gains_near_one(folder):
    """Qwen stores each gain less one, and gains of two would magnify rounding."""
    tensors = load_file(path := folder / "model.safetensors")
    for name, values in tensors.items():
        values -= float(values.ndim == 1 and "norm" in name and "linear_attn" not in name)
    save_file(tensors, path, {"format": "pt"})


def save_with_mtp(family, folder):
    """Saves a model with a head, and in `folder / "layer"` that head as a model of one layer."""
    is_qwen, config = family.startswith("qwen"), tiny_config(family)
    config.num_hidden_layers, config.first_k_dense_replace = 1, 0
    if is_qwen:
        config.layer_types, config.mlp_only_layers = ["full_attention"], []
    layer = load_file(save_tiny(family, folder / "layer", config=config) / "model.safetensors")
    tensors = load_file(save_tiny(family, folder) / "model.safetensors")
    module = "mtp.layers.0." if is_qwen else "model.layers.3."
    for name, values in layer.items():
        if name.startswith("model.layers.0."):
            tensors[name.replace("model.layers.0.", module)] = values
    final_norm = "mtp.norm.weight" if is_qwen else f"{module}shared_head.norm.weight"
    tensors[final_norm] = layer["model.norm.weight"]
    inputs = (torch.rand(64) + 0.5, torch.rand(64) + 0.5, torch.randn(64, 128) * 0.12)
    for name, values in zip(_QWEN_INPUTS if is_qwen else _DEEPSEEK_INPUTS, inputs, strict=True):
        tensors[f"{name}.weight"] = values.bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for own in (folder, folder / "layer") if is_qwen else ():
        _with_gains_near_one(own)
    return folder


class TorchMtp:
    def __init__(self, folder):
        self._model, self._layer = (
            AutoModelForCausalLM.from_pretrained(own, dtype=torch.float32)
            for own in (folder, folder / "layer")
        )
        tensors = load_file(folder / "model.safetensors")
        self._is_qwen = "mtp.fc.weight" in tensors
        names = _QWEN_INPUTS if self._is_qwen else _DEEPSEEK_INPUTS
        *self._gains, self._projection = (tensors[f"{name}.weight"].float() for name in names)

    def _outputs(self, tokens, states):
        embedded = self._model.model.embed_tokens(torch.tensor(tokens))
        normed = [
            torch.rms_norm(x, (64,), gain + self._is_qwen, self._model.config.rms_norm_eps)
            for x, gain in zip((embedded, states), self._gains, strict=True)
        ]
        inputs = torch.cat(normed, -1) @ self._projection.T
        return self._layer.model(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0]

    @torch.no_grad()
    def logprobs(self, tokens, drafts):
        """Of the token after `tokens` and then `drafts`, which the model itself has not seen."""
        states = self._model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[
            0
        ]
        for count in range(len(drafts) + 1):
            output = self._outputs([*tokens[1:], *drafts[:count]], states)[-1:]
            states = torch.cat([states, output])
        return self._model.lm_head(output[0]).log_softmax(-1)
