"""Later checkpoints of a tiny model, as a trainer would save them."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def save_trained(model_folder, folder, seed, *, with_tokenizer=True):
    """The same model with every matrix moved, by enough to change every reply."""
    left_out = () if with_tokenizer else ("tokenizer*", "chat_template*")
    ignore = shutil.ignore_patterns("*.safetensors", *left_out)
    shutil.copytree(model_folder, folder, ignore=ignore, dirs_exist_ok=True)
    chance = torch.Generator().manual_seed(seed)
    for path in sorted(model_folder.glob("*.safetensors")):
        tensors = {name: values.clone() for name, values in load_file(path).items()}
        for values in tensors.values():
            if values.ndim == 2 and values.is_floating_point():
                values.mul_(1 + 0.3 * torch.randn(values.shape, generator=chance))
        save_file(tensors, folder / path.name, {"format": "pt"})
    return folder
